"""Data parallelism: how losses and layers reach the other replicas that share their batch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from polytape._base.dtypes import Shape
from polytape._base.op import Op
from polytape._tape.graph import Graph
from polytape._tensor import context
from polytape._tensor.recorder import value_of
from polytape._tensor.tensor import Tensor


class Replicas(Protocol):
    """Processes that each run a step on their part of a batch. Equal ones share a recording."""

    @property
    def collective(self) -> Op:
        """The op behind `add_up`. It has effects, but all the replicas may repeat it together."""

    @property
    def shares_statistics(self) -> bool:
        """Whether batch norm uses the statistics of the whole batch."""

    @property
    def batch_size(self) -> int | None:
        """The rows of the whole batch, if that is known."""

    def add_up(self, tensors: Sequence[Tensor], what: str) -> list[Tensor]:
        """Each tensor's sum over the replicas, with gradients."""

    def loss(
        self, total: Tensor, count: Tensor, reduction: Literal["mean", "sum"], name: str
    ) -> Tensor:
        """The loss to go on with, given the sum of this replica's losses and of their weights."""

    def check_loss(self, loss: Tensor, tensors: Sequence[Tensor]) -> None:
        """Raise if the gradients of this loss for these tensors cannot be combined."""

    def check_time_first(self, shape: Shape, layer: str) -> None:
        """Raise if a layer that takes (time, batch, ...) has got a sequence that was split."""


def sharing_batch(replicas: Replicas) -> AbstractContextManager[None]:
    """Within this block, the losses and batch norm work on the batch of all these replicas."""
    return context.setting(context.replicas, replicas)


def current_replicas() -> Replicas | None:
    """Those of the `sharing_batch` block that is running."""
    return context.replicas.get()


def recorded_so_far(outputs: Sequence[Tensor]) -> Graph | None:
    """The graph of the recording in progress, if any. Its inputs are the function's arguments."""
    recorder = context.recording.get()
    if recorder is None:
        return None
    values = [value_of(tensor._live()) for tensor in outputs]
    builder = recorder.builder
    later = [link.value for link in recorder.captured] + list(builder.constants)
    later += [command.result for command in builder.commands[:1]]
    return builder.finish(range(min(later, default=len(builder.values))), values, {})


def shares_data(a: Tensor, b: Tensor) -> bool:
    """Whether one is a `detach()` of the other, and neither has been written since."""
    return a._live()._data is b._live()._data
