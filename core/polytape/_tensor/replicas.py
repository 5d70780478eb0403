"""The interface through which losses and layers communicate with other data-parallel replicas."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from polytape._base.dtypes import Shape
from polytape._base.op import Op
from polytape._tape.graph import Graph
from polytape._tensor import context
from polytape._tensor.recorder import current_recorder, value_of
from polytape._tensor.tensor import Tensor


class Replicas(Protocol):
    """Processes that each run the same step on their shard of a batch.

    Instances must be hashable. Those that compare equal share a `jit` recording.
    """

    @property
    def collective(self) -> Op:
        """The all-reduce op behind `add_up`. It has effects, but the replicas may all rerun it."""

    @property
    def shares_statistics(self) -> bool:
        """Whether batch norm uses the statistics of the whole batch."""

    @property
    def batch_size(self) -> int | None:
        """The size of the whole batch, or None if it is unknown."""

    def add_up(self, tensors: Sequence[Tensor], what: str) -> list[Tensor]:
        """Return each tensor's sum over the replicas. This all-reduce is differentiable."""

    def loss(
        self, total: Tensor, count: Tensor, reduction: Literal["mean", "sum"], name: str
    ) -> Tensor:
        """Return the reduced loss, given this replica's sums of losses and its sum of weights."""

    def check_loss(self, loss: Tensor, tensors: Sequence[Tensor]) -> None:
        """Raise if the gradients of this loss for these tensors cannot be combined."""

    def check_time_first(self, shape: Shape, layer: str) -> None:
        """Raise if a layer that takes (time, batch, ...) got a sequence that was split by time."""


def sharing_batch(replicas: Replicas) -> AbstractContextManager[None]:
    """Make losses and batch norm inside a block use the combined batch of these replicas."""
    return context.setting(context.replicas, replicas)


def current_replicas() -> Replicas | None:
    """Return the replicas of the enclosing `sharing_batch` block, if there is one."""
    return context.replicas.get()


def recorded_so_far(outputs: Sequence[Tensor]) -> Graph | None:
    """Return the graph from the function's arguments to `outputs`, or None if not recording."""
    recorder = current_recorder()
    if recorder is None:
        return None
    values = [value_of(tensor.traced()) for tensor in outputs]
    builder = recorder.builder
    later = [link.value for link in recorder.captured] + list(builder.constants)
    later += [command.result for command in builder.commands[:1]]
    return builder.finish(range(min(later, default=len(builder.values))), values, {})


def shares_data(a: Tensor, b: Tensor) -> bool:
    """Return whether one tensor is a `detach()` of the other, with no write to either since."""
    return a.traced().impl is b.traced().impl
