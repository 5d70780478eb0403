"""Data-parallel training over MPI, and batch inference on Ray.

Importing the submodule `mpi` joins the MPI job, so it must be imported explicitly.
"""

from typing import TYPE_CHECKING

from polytape.plugin import lazy_exports

if TYPE_CHECKING:
    from polytape_distributed._ray.cluster import local_cluster
    from polytape_distributed._ray.predictor import predictor
else:
    __getattr__, __dir__ = lazy_exports(
        __name__, names={"_ray.cluster": ["local_cluster"], "_ray.predictor": ["predictor"]}
    )

__all__ = ["local_cluster", "predictor"]
