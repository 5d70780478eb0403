"""Record tensor work once, and replay it as fused kernels on any GPU."""

import importlib as _importlib
import typing as _typing

from polytape._base import started as _started  # noqa: F401
from polytape._base.lazy import lazy_exports as _lazy_exports
from polytape._base.registry import registry as _registry
from polytape._tensor import context as _context

__version__ = "0.1.0"

# For a program that has only imported a submodule. Importing the engine replaces these two.
_context.default.engine = lambda: _importlib.import_module("polytape._api").current_engine()
_registry.load_plugins = lambda: _importlib.import_module("polytape._plugins.loader").installed()

if _typing.TYPE_CHECKING:
    from polytape import fft as fft
    from polytape import kernel as kernel
    from polytape import nn as nn
    from polytape import op as op
    from polytape import optim as optim
    from polytape import random as random
    from polytape._api import *  # noqa: F403
    from polytape._api import __array_api_version__ as __array_api_version__
    from polytape._api import __array_namespace_info__ as __array_namespace_info__
    from polytape._base.bfloat16 import bfloat16 as bfloat16
else:
    __getattr__, __dir__ = _lazy_exports(
        __name__,
        "_api",
        names={
            "_api": ["__array_api_version__", "__array_namespace_info__"],
            "_base.bfloat16": ["bfloat16"],
        },
        submodules=["fft", "kernel", "nn", "op", "optim", "random"],
    )
