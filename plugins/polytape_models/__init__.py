"""GPT-2, Llama and ResNet, from Hugging Face or a folder. `docs/models.md` is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polytape_models._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Every program loads this package for its plugin, and the rest only if it uses that."""
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("polytape_models._api")
        globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
    if name not in globals():
        raise AttributeError(f"module 'polytape_models' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
