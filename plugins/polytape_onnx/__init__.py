"""Imports ONNX models into tapes. `docs/onnx.md` is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from polytape.plugin import import_extra
from polytape_onnx._errors import ModelError

if TYPE_CHECKING:
    from polytape_onnx._model import Model, load
    from polytape_onnx._ports import Port

__all__ = ["Model", "ModelError", "Port", "load"]


def _needing_onnx(module: str) -> Any:
    """Every program loads this package for its plugin, and onnx only if it reads a model."""
    import_extra("onnx", "onnx")
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> Any:
    if name == "backend":
        return _needing_onnx("backend")
    if name in __all__:
        return getattr(_needing_onnx("_ports" if name == "Port" else "_model"), name)
    raise AttributeError(f"module 'polytape_onnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "backend"]
