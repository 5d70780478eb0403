"""Streaming pipelines that run stages of tensor operations on audio and video frames.

Build a `Stage` with `StageBuilder` and run it in a `Pipeline`, or describe both in JSON and call
`load_network`. Media files, JSON networks and worker processes need the `pipeline` extra.
"""

from functools import partial
from typing import TYPE_CHECKING

from polytape.plugin import import_extra, lazy_exports

if TYPE_CHECKING:
    from polytape_pipeline._api import *  # noqa: F403
    from polytape_pipeline._json.api import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        "_api",
        names={
            "_json.api": [
                "Issue",
                "Network",
                "NetworkError",
                "Report",
                "apply_patch",
                "load_network",
                "network_schema",
                "save_network",
                "validate",
            ]
        },
        requires={"_json.api": partial(import_extra, "pydantic", "pipeline")},
    )
