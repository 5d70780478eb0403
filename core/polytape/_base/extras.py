"""Imports optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from polytape._base.errors import PluginError, PolytapeError


def import_extra(
    module: str, extra: str, *, name: str | None = None, error: type[PolytapeError] = PluginError
) -> Any:
    """Import an optional dependency, or raise an error that says how to install it.

    Args:
        module: The module to import.
        extra: The Polytape extra that installs it.
        name: The name to show in the error, by default `module`.
        error: The type of error to raise.
    """
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise error(
            f"{name or module} cannot be imported ({cause}). Install the {extra} extra: "
            f'pip install ".[{extra}]" in Polytape\'s source folder'
        ) from None
