"""What the author of a backend or another plugin needs. `docs/plugins.md` is the guide."""

from polytape._base.dlpack import View
from polytape._base.extras import import_extra
from polytape._base.files import write_atomically
from polytape._base.interrupts import uninterrupted
from polytape._base.parallel import in_parallel
from polytape._device import (
    Backend,
    Cache,
    DeviceInfo,
    Exchange,
    KernelDevice,
    Launch,
    Limits,
    Replay,
    Shared,
    TapeDevice,
    Window,
)
from polytape._engine.current import chosen as chosen_engine
from polytape._engine.devices import prefer_device
from polytape._engine.handoff import attach, share
from polytape._engine.hooks import API_VERSION, hookimpl
from polytape._engine.procedure import Procedure
from polytape._kernel.ir import Kernel, Let, Local, Name, Slot
from polytape._kernel.printer import Chaining, Dialect, Source
from polytape._stored.route import CheckpointRoute, route_checkpoints
from polytape._tape.graph import Command, Graph, GraphBuilder
from polytape._tape.interpreter import interpret
from polytape._templates.candidate import Call
from polytape._templates.library import Gemm, Strides, library_matmul
from polytape._templates.library_attention import PlainAttention, library_attention
from polytape._tensor.context import depend_on, gradient_hook, is_recording
from polytape._tensor.recorder import recorded_as, stands_for
from polytape._tensor.replicas import Replicas, recorded_so_far, shares_data, sharing_batch
from polytape._tensor.tensor import take_apart

__all__ = [
    "API_VERSION",
    "Backend",
    "Cache",
    "Call",
    "Chaining",
    "CheckpointRoute",
    "Command",
    "DeviceInfo",
    "Dialect",
    "Exchange",
    "Gemm",
    "Graph",
    "GraphBuilder",
    "Kernel",
    "KernelDevice",
    "Launch",
    "Let",
    "Limits",
    "Local",
    "Name",
    "PlainAttention",
    "Procedure",
    "Replay",
    "Replicas",
    "Shared",
    "Slot",
    "Source",
    "Strides",
    "TapeDevice",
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
    "library_attention",
    "library_matmul",
    "prefer_device",
    "recorded_as",
    "recorded_so_far",
    "route_checkpoints",
    "share",
    "shares_data",
    "sharing_batch",
    "stands_for",
    "take_apart",
    "uninterrupted",
    "write_atomically",
]
