"""Record tensor work once, and replay it as fused kernels on any GPU."""

import functools as _functools
import importlib as _importlib
import typing as _typing

from polytape._base.dtypes import named as _named
from polytape._base.registry import registry as _registry
from polytape._tensor import context as _context

__version__ = "0.1.0"

_MODULES = ("fft", "kernel", "nn", "op", "optim", "random")
_SPECIAL = ("__all__", "__array_api_version__", "__array_namespace_info__")


@_functools.cache
def _load_api() -> dict[str, _typing.Any]:
    """Import the ops, the compiler and the engine, and give this module their public names."""
    api = _importlib.import_module("polytape._api")
    names = {name: getattr(api, name) for name in (*api.__all__, *_SPECIAL)}
    globals().update(names, __all__=sorted([*api.__all__, *_MODULES, "bfloat16"]))
    return globals()


# For a program that has only imported a submodule. Importing the engine replaces these two.
_context.default.engine = lambda: _load_api()["current_engine"]()
_registry.load_plugins = lambda: _importlib.import_module("polytape._engine.plugins").installed()

if _typing.TYPE_CHECKING:
    from polytape import fft as fft
    from polytape import kernel as kernel
    from polytape import nn as nn
    from polytape import op as op
    from polytape import optim as optim
    from polytape import random as random
    from polytape._api import *  # noqa: F403
    from polytape._api import __array_api_version__ as __array_api_version__
    from polytape._ops.data_types import __array_namespace_info__ as __array_namespace_info__

    bfloat16 = _named("bfloat16")
else:

    def __getattr__(name: str) -> object:
        """Nearly everything is imported only when it is needed."""
        if name in _MODULES:
            return _importlib.import_module(f"polytape.{name}")
        if name == "bfloat16":
            return _named(name)
        if (name in _SPECIAL or not name.startswith("_")) and name in _load_api():
            return globals()[name]
        raise AttributeError(f"module 'polytape' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*_load_api()["__all__"], *globals()})
