"""Importing what only an extra installs."""

from __future__ import annotations

import importlib
from typing import Any

from polytape._base.errors import PluginError, PolytapeError


def import_extra(
    module: str, extra: str, *, name: str | None = None, error: type[PolytapeError] = PluginError
) -> Any:
    """The module, or an error with the line that installs it. `name` is what users know it by."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise error(
            f"{name or module} cannot be imported ({cause}). Install the {extra} extra: "
            f'pip install ".[{extra}]" in Polytape\'s source folder'
        ) from None
