"""The built-in ops, one package for each family. They register through the plugin hook."""

import importlib
import pkgutil

from polytape._plugins.hooks import API_VERSION, hookimpl
from polytape.op import Op

POLYTAPE_API = API_VERSION


@hookimpl
def polytape_ops() -> list[Op]:
    """Import every module of this package, and return the ops that they define."""
    names = (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    found = (value for name in names for value in vars(importlib.import_module(name)).values())
    return sorted({value for value in found if isinstance(value, Op)}, key=lambda op: op.name)
