"""Training on MPI and inference on Ray. `docs/mpi.md` and `docs/ray.md` are the guides.

The submodule `mpi` is imported by name, since that joins the job.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polytape_distributed._ray.cluster import local_cluster
    from polytape_distributed._ray.predictor import predictor

__all__ = ["local_cluster", "predictor"]
_HOMES = {"local_cluster": "cluster", "predictor": "predictor"}


def __getattr__(name: str) -> Any:
    """Every program loads this package for its op, and the rest only if it asks."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._ray.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
