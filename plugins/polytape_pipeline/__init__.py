"""Stages over live streams, from Python or from JSON. `docs/pipelines.md` is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from polytape.plugin import import_extra

if TYPE_CHECKING:
    from polytape_pipeline._api import *  # noqa: F403
    from polytape_pipeline._json.api import *  # noqa: F403

_OF_NETWORKS = (
    "Issue",
    "Network",
    "NetworkError",
    "Report",
    "apply_patch",
    "load_network",
    "network_schema",
    "save_network",
    "validate",
)


def __getattr__(name: str) -> Any:
    """Every program loads this package for its commands, and pydantic only if it has networks."""
    if name in _OF_NETWORKS:
        import_extra("pydantic", "pipeline")
        return getattr(importlib.import_module(f"{__name__}._json.api"), name)
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module(f"{__name__}._api")
        globals().update({x: getattr(api, x) for x in api.__all__})
        globals()["__all__"] = sorted([*api.__all__, *_OF_NETWORKS])
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
