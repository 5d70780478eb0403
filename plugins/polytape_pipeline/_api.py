"""The public names that work without the `pipeline` extra."""

from polytape_pipeline._asset import Asset
from polytape_pipeline._asset_manager import AssetManager
from polytape_pipeline._builder import StageBuilder
from polytape_pipeline._errors import AssetError, ExpressionError, PipelineError, PortError
from polytape_pipeline._events import Event
from polytape_pipeline._pipeline import Pipeline
from polytape_pipeline._ports import Input, Output
from polytape_pipeline._queue import Join, Queue
from polytape_pipeline._results import Result
from polytape_pipeline._stage import Stage
from polytape_pipeline._stats import Stats
from polytape_pipeline._steps.registry import register_cpu_op, register_tensor_op
from polytape_pipeline._streams import IterableStream, MediaStream

__all__ = [
    "Asset",
    "AssetError",
    "AssetManager",
    "Event",
    "ExpressionError",
    "Input",
    "IterableStream",
    "Join",
    "MediaStream",
    "Output",
    "Pipeline",
    "PipelineError",
    "PortError",
    "Queue",
    "Result",
    "Stage",
    "StageBuilder",
    "Stats",
    "register_cpu_op",
    "register_tensor_op",
]
