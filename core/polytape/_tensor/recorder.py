"""The executor that writes ops down, and keeps track of the real tensors that they touch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import numpy as np

from polytape._base.dlpack import HOST
from polytape._base.dtypes import Spec
from polytape._base.errors import DeviceError, GradientError, RecordingError
from polytape._base.op import Attrs, Op
from polytape._tape.graph import MAX_ITEMS, MAX_LENGTH, GraphBuilder
from polytape._tape.origin import Origin, shown
from polytape._tensor import lost_writes
from polytape._tensor.autograd import FIRST_ORDER, passing_on
from polytape._tensor.context import Data, Executor, Observer, recording, setting
from polytape._tensor.number import Floats, Number
from polytape._tensor.origins import caller
from polytape._tensor.tensor import Tensor


class Recorded(Data):
    """A value on the tape, and the origin of the command that has just made it."""

    __slots__ = ("origin", "value")
    executor: Recorder

    def __init__(self, recorder: Recorder, value: int, origin: Origin | None = None) -> None:
        super().__init__(recorder)
        self.value, self.origin = value, origin


@dataclass(eq=False)
class Link:
    """A real tensor, the stand-in that takes its place, and the input that it arrives in.

    Gradients for the real tensor end at `leaf`: the stand-in, unless the tensor has a history.
    The first use of `.grad` either resets it or reads it, which makes the gradient that was there,
    if any, the link `grad`. One that is reset, made anew and then consumed is a temporary:
    it was read when the tensor had the value `read_at`, and the tensor was then written.
    """

    source: Tensor | None
    stand_in: Tensor
    leaf: Tensor
    value: int
    was_target: object = False  # What `role` gave for the real tensor.
    grad_use: str | None = None
    read_at: int | None = None
    grad: Link | None = None


def role(tensor: Tensor) -> object:
    """Whether it needs a gradient as a leaf. None if it has a history, or FIRST_ORDER."""
    history = tensor._history
    return tensor._is_target if history is None else history if history is FIRST_ORDER else None


def value_of(tensor: Tensor) -> int:
    assert isinstance(tensor._data, Recorded)
    return tensor._data.value


class Recorder:
    """Builds a graph. A real tensor that the code touches becomes state, by reference."""

    _place = HOST
    _lock: AbstractContextManager[Any] = nullcontext()
    _max_length, _max_values = float(MAX_LENGTH), float(MAX_ITEMS)

    def __init__(self) -> None:
        self.engine: Executor | None = None
        self.builder = GraphBuilder()
        self.observer: Observer | None = None
        self.floats: Floats | None = None
        self.captured: list[Link] = []
        self.touched: dict[int, Tensor] = {}
        self.written: list[Tensor] = []  # Copies, which must be read afterwards.
        self.open = True
        self._links: dict[int, Link] = {}
        self._given_origin: Origin | None = None

    def tensor(self, value: int) -> Tensor:
        return Tensor(self.builder.values[value], Recorded(self, value))

    def link(self, spec: Spec, source: Tensor | None) -> Link:
        """A new input, for a real tensor or for host data."""
        value = self.builder.value(spec)
        if id(source) in self._links:  # One tensor given twice: the second input is never read.
            return replace(self._links[id(source)], source=None, value=value)
        leaf = self.tensor(value)
        link = self._links[id(leaf)] = Link(source, leaf, leaf, value)
        if source is not None:
            self._check_owner(source)
            link.was_target = role(source)
            leaf._requires_grad = link.was_target in (True, None)
            if link.was_target is FIRST_ORDER:
                leaf._origin = FIRST_ORDER
            elif link.was_target is None:
                link.stand_in = self.tensor(value)
                link.stand_in._origin = passing_on(leaf)
            self._links[id(source)] = link
        return link

    def stand_in(self, tensor: Tensor) -> Tensor:
        if tensor._data.executor is self:
            return tensor
        self.touched[id(tensor)] = tensor
        lost_writes.keep(tensor)  # Replays read it unseen.
        if id(tensor) not in self._links:
            self.captured.append(self.link(tensor.spec, tensor))
        return self._links[id(tensor)].stand_in

    def grad_holder(self, tensor: Tensor, use: Literal["read", "reset", "set", "add"]) -> Tensor:
        """The stand-in, with the `_grad` that the plain function would see at this point."""
        holder = self.stand_in(tensor)
        link = self._links.get(id(holder))
        if link is None or link.source is None:
            return holder
        if link.was_target is None:
            raise GradientError(
                "backward() inside a jit function reached a tensor that was computed outside "
                "it: compute that tensor inside, detach() it, or call backward() outside"
            )
        if use in ("reset", "add"):
            link.read_at = None
        elif use == "read" and link.read_at is None:
            link.read_at = value_of(holder)
        if link.grad_use is None:
            link.grad_use = "reset" if use == "reset" else "read"
            if use != "reset" and link.source._grad is not None:
                link.grad = self.link(holder.spec, None)
                holder._grad = link.grad.stand_in
        return holder

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Record the ops of a block."""
        was_open, self.open = self.open, True
        try:
            with setting(recording, self):
                yield
        finally:
            self.open = was_open

    @contextmanager
    def coming_from(self, origin: Origin | None) -> Iterator[None]:
        """Give a block's commands this origin, unless an outer block has given them one."""
        before, self._given_origin = self._given_origin, self._given_origin or origin
        try:
            yield
        finally:
            self._given_origin = before

    def _origin(self) -> Origin | None:
        return self._given_origin or caller()

    def close(self) -> None:
        """Stand-ins that escaped stay tied to this recorder, which must not pin real tensors."""
        self.open = False
        self.captured, self.touched, self._links, self.written = [], {}, {}, []
        self.observer = self.floats = None

    def _check_owner(self, tensor: Tensor) -> None:
        owner = tensor._data.executor
        if isinstance(owner, Recorder):
            escaped()
        if self.engine is None:
            self.engine = owner
        elif owner is not self.engine:
            raise DeviceError(
                f"one function uses tensors of two engines, {self.engine} and {owner}: "
                "move one with Tensor.to"
            )

    def _apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[Data]:
        if (
            len(self.builder.commands) >= self._max_length
            or len(self.builder.values) + len(specs) > self._max_values
        ):
            raise RecordingError(
                f"a tape has at most {MAX_LENGTH} commands and {MAX_ITEMS} values, and Python's "
                "loops are unrolled: call a shorter jit function in the loop"
            )
        values = [self._operand(x).value for x in operands]
        origin = self.builder.origin = self._origin()
        return [Recorded(self, v, origin) for v in self.builder.command(op, values, attrs, specs)]

    def _repeat(self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs) -> None:
        """Each call is checked."""

    def _operand(self, x: Tensor | np.ndarray) -> Recorded:
        if not self.open:
            escaped()
        if isinstance(x, np.ndarray):
            return Recorded(self, self.builder.constant(x.copy()))
        return Recorded(self, value_of(x._live() if type(x) is Number else self.stand_in(x)))

    def _upload(self, array: np.ndarray) -> Data:
        return self._operand(array)

    def _assign(self, tensor: Tensor, value: Tensor | np.ndarray) -> None:
        tensor._hold(self._operand(value))

    def _read(self, tensor: Tensor, *request: object) -> NoReturn:
        if not self.open:
            escaped()
        raise RecordingError(
            "a tensor has no value while a jit function is recorded: return it and read it "
            "outside, or choose with polytape.where"
        )

    _export = _cuda_interface = _read


@contextmanager
def recorded_as(name: str) -> Iterator[None]:
    """For importers: profiles show this name for a block's commands, in place of a source line."""
    if (recorder := recording.get()) is None:
        yield
    else:
        with recorder.coming_from(Origin("", 0, shown(name))):
            yield


def stands_for(tensor: Tensor) -> Tensor:
    """The tensor from outside a recording for which this one stands in, or else this one."""
    recorder = recording.get()
    link = None if recorder is None else recorder._links.get(id(tensor))
    return tensor if link is None or link.source is None else link.source


def escaped() -> NoReturn:
    raise RecordingError(
        "this tensor was made while a jit function was recorded, and has no value outside it: "
        "return it from the function, or assign it to a tensor that was made before"
    )
