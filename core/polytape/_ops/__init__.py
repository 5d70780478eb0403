"""The built-in ops, a file a family. They are registered by the same hook as anyone's."""

import importlib
import pkgutil

from polytape._engine.hooks import API_VERSION, hookimpl
from polytape.op import Op

POLYTAPE_API = API_VERSION


@hookimpl
def polytape_ops() -> list[Op]:
    names = (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    found = (value for name in names for value in vars(importlib.import_module(name)).values())
    return sorted({value for value in found if isinstance(value, Op)}, key=lambda op: op.name)
