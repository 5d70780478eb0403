"""Module attributes that are imported on first use (PEP 562)."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def lazy_exports(
    package: str,
    default: str | None = None,
    *,
    names: Mapping[str, Sequence[str]] | None = None,
    submodules: Sequence[str] = (),
    requires: Mapping[str, Callable[[], object]] | None = None,
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a package that imports its names on first use.

    Every program imports every installed plugin, so a plugin should put off its slow imports.
    Import the same names under `if TYPE_CHECKING:`, so that type checkers see them.

    Args:
        package: The package's `__name__`. The modules below are named relative to it.
        default: The module that holds the public names that `names` does not list. If the
            package has no `__all__`, it gets this module's, extended by `names` and `submodules`.
        names: Other modules, each with the names that it holds.
        submodules: Submodules that can be used as attributes, without an import statement.
        requires: For a module, a function to call before it is imported, such as one that
            checks for an optional dependency with `import_extra`.

    Example:
        In the `__init__.py` of a package whose public names are in `_api.py`:

        ```python
        __getattr__, __dir__ = lazy_exports(__name__, "_api")
        ```
    """
    namespace = vars(sys.modules[package])
    listed = names or {}
    checks = requires or {}
    module_of = {name: module for module, group in listed.items() for name in group}

    def load(module: str) -> Any:
        if module in checks:
            checks[module]()
        return importlib.import_module(f"{package}.{module}")

    def bind(module: str, group: Sequence[str]) -> None:
        loaded = load(module)
        namespace.update({name: getattr(loaded, name) for name in group})

    def public_names() -> list[str]:
        if "__all__" not in namespace:
            exported = load(default).__all__ if default else []
            others = [name for name in module_of if not name.startswith("_")]
            namespace["__all__"] = sorted({*exported, *others, *submodules})
        return namespace["__all__"]

    def get_attribute(name: str) -> Any:
        if name == "__all__":
            return public_names()
        if name in submodules:
            return load(name)
        if name in module_of:
            bind(module_of[name], listed[module_of[name]])
        elif default and not name.startswith("_") and name in public_names():
            elsewhere = {*module_of, *submodules, *namespace}
            bind(default, [other for other in public_names() if other not in elsewhere])
        if name not in namespace:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace[name]

    def list_attributes() -> list[str]:
        dunders = [name for name in namespace if name.startswith("__")]
        return sorted({*public_names(), *module_of, *submodules, *dunders})

    return get_attribute, list_attributes
