"""The API for authors of backends and other plugins.

The guides `docs/plugins.md` and `docs/writing-a-backend.md` show how to use it.
"""

from polytape._base.dlpack import View
from polytape._base.errors import ThreadLimitError
from polytape._base.extras import import_extra
from polytape._base.files import write_atomically
from polytape._base.interrupts import uninterrupted
from polytape._base.lazy import lazy_exports
from polytape._base.parallel import in_parallel
from polytape._compiler.launch.plan import Dispatch, Plan
from polytape._device import (
    Backend,
    Cache,
    DeviceInfo,
    Exchange,
    KernelDevice,
    Launch,
    Replay,
    Shared,
    TapeDevice,
    Window,
    prepared_once,
)
from polytape._device_spec import Costs, DeviceSpec, FragmentLayout, GemmCosts, MatrixUnit
from polytape._engine.engine import chosen_engine
from polytape._engine.procedure import Procedure
from polytape._engine.shared_memory import attach, share
from polytape._kernel.ir import Kernel, Let, Local, Name, Slot, TensorMap, local_bytes
from polytape._kernel.printer import Dialect, PersistentKernel, Source
from polytape._plugins.compiling import plan
from polytape._plugins.devices import prefer_device
from polytape._plugins.hooks import API_VERSION, hookimpl
from polytape._stored.route import CheckpointRoute, route_checkpoints
from polytape._tape.graph import Command, Graph, GraphBuilder, Region
from polytape._tape.interpreter import interpret
from polytape._templates.attention.library import PlainAttention, library_attention
from polytape._templates.candidate import Call
from polytape._templates.gemm.library import Gemm, Strides, library_matmul
from polytape._tensor.context import depend_on, gradient_hook, is_recording
from polytape._tensor.recorder import recorded_as, stands_for, unguarded
from polytape._tensor.replicas import Replicas, recorded_so_far, shares_data, sharing_batch
from polytape._tensor.tensor import take_apart

Limits = DeviceSpec
"""The type of `engine.limits`, and of the `limits` that an op's template receives."""

__all__ = [
    "API_VERSION",
    "Backend",
    "Cache",
    "Call",
    "CheckpointRoute",
    "Command",
    "Costs",
    "DeviceInfo",
    "DeviceSpec",
    "Dialect",
    "Dispatch",
    "Exchange",
    "FragmentLayout",
    "Gemm",
    "GemmCosts",
    "Graph",
    "GraphBuilder",
    "Kernel",
    "KernelDevice",
    "Launch",
    "Let",
    "Limits",
    "Local",
    "MatrixUnit",
    "Name",
    "PersistentKernel",
    "PlainAttention",
    "Plan",
    "Procedure",
    "Region",
    "Replay",
    "Replicas",
    "Shared",
    "Slot",
    "Source",
    "Strides",
    "TapeDevice",
    "TensorMap",
    "ThreadLimitError",
    "View",
    "Window",
    "attach",
    "chosen_engine",
    "depend_on",
    "gradient_hook",
    "hookimpl",
    "import_extra",
    "in_parallel",
    "interpret",
    "is_recording",
    "lazy_exports",
    "library_attention",
    "library_matmul",
    "local_bytes",
    "plan",
    "prefer_device",
    "prepared_once",
    "recorded_as",
    "recorded_so_far",
    "route_checkpoints",
    "share",
    "shares_data",
    "sharing_batch",
    "stands_for",
    "take_apart",
    "unguarded",
    "uninterrupted",
    "write_atomically",
]
