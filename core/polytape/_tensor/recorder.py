"""The executor that records ops into a graph, and maps real tensors to their tracers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from polytape._base.dlpack import HOST
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import DeviceError, GradientError, RecordingError
from polytape._base.op import Attrs, Op
from polytape._base.symbolic.guards import RecordingGuards, scope
from polytape._base.symbolic.sizes import plain
from polytape._base.tracing import without_tracing
from polytape._tape.graph import MAX_ITEMS, MAX_LENGTH, GraphBuilder
from polytape._tape.origin import Origin, sanitize
from polytape._tensor import lost_writes
from polytape._tensor.autograd import FIRST_ORDER, identity_node
from polytape._tensor.changes import VersionCounter
from polytape._tensor.context import Data, GradUse, Observer, is_unguarded, recording, setting
from polytape._tensor.number import Number, Term
from polytape._tensor.origins import caller
from polytape._tensor.tensor import Tensor

T = TypeVar("T")


class Recorded(Data):
    """A tracer's data: a value in the graph, and the origin of the command that computed it."""

    __slots__ = ("origin", "value")
    executor: Recorder

    def __init__(self, recorder: Recorder, value: int, origin: Origin | None = None) -> None:
        super().__init__(recorder)
        self.value, self.origin = value, origin


@dataclass(eq=False)
class Link:
    """Connects an input of the graph to the real tensor that supplies it, and to its tracer.

    Attributes:
        source: The real tensor, or None for host data.
        tracer: The tracer that replaces the real tensor while recording.
        leaf: Where the real tensor's gradients end. It is the tracer, unless the real tensor has an
            autograd history.
        value: The input's value in the graph.
        grad_role: What `grad_role` returned for the real tensor.
        grad_use: Whether the first use of `.grad` was a "reset" or a "read".
        read_at: The tensor's value when `.grad` was read. A gradient that is reset, recomputed and
            read, and whose tensor is then updated, is a temporary that a replay need not store.
        grad: The input for the gradient from before the call, if the function read one.
    """

    source: Tensor | None
    tracer: Tensor
    leaf: Tensor
    value: int
    grad_role: object = False
    grad_use: str | None = None
    read_at: int | None = None
    grad: Link | None = None


def grad_role(tensor: Tensor) -> object:
    """Return whether a leaf requires a gradient. For other tensors, return None or FIRST_ORDER."""
    history = tensor.grad_node
    return tensor.is_grad_leaf if history is None else history if history is FIRST_ORDER else None


def value_of(tensor: Tensor) -> int:
    """Return a tracer's value in the graph."""
    assert isinstance(tensor.impl, Recorded)
    return tensor.impl.value


class Floats:
    """The run-time floats of one recording.

    Attributes:
        terms: The expressions that each replay evaluates on the host.
        conditions: Guards, as pairs of a term and the value that it must have again.
        inputs: The terms that are inputs of the graph, each in one dtype.
        inspected: Whether the code used a float in a way that a tracer cannot imitate. The function
            must then be recorded again with real floats.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.terms: list[Term] = []
        self.conditions: list[tuple[Term, Any]] = []
        self.inputs: dict[tuple[Term, DType], Link] = {}
        self.inspected = self.closed = False
        self.recorder = recorder

    def source(self, value: float, *, argument: bool) -> Number:
        return self.number(Term(None, (), value, argument))

    def number(self, term: Term) -> Number:
        self.terms.append(term)
        return Number(term.value, Data(self.recorder), term)

    def tensor(self, term: Term, dtype: DType) -> Tensor:
        if (term, dtype) not in self.inputs:
            self.inputs[term, dtype] = self.recorder.link(Spec((), dtype), None)
        return self.inputs[term, dtype].tracer.shallow_copy()


class Recorder:
    """Builds a graph. Each real tensor that the code touches is captured by reference, as state."""

    dlpack_device = HOST
    lock: AbstractContextManager[Any] = nullcontext()
    max_commands, max_values = float(MAX_LENGTH), float(MAX_ITEMS)

    def __init__(self) -> None:
        self.engine: Any = None
        self.version = VersionCounter()
        self.builder = GraphBuilder()
        self.observer: Observer | None = None
        self.floats: Floats | None = None
        self.guards: RecordingGuards | None = None  # Without any, the enclosing ones apply.
        self.size_reader: Callable[[Tensor, str, int | None], int] | None = None
        self.captured: list[Link] = []
        self.touched: dict[int, Tensor] = {}
        self.written: list[Tensor] = []  # Written copies, which must be read before the end.
        self.open = True
        self._links: dict[int, Link] = {}
        self._given_origin: Origin | None = None

    def tensor(self, value: int) -> Tensor:
        return Tensor(self.builder.values[value], Recorded(self, value))

    def link(self, spec: Spec, source: Tensor | None) -> Link:
        """Add an input to the graph, for a real tensor or for host data."""
        value = self.builder.value(spec)
        # The same tensor was passed twice, so the second input is never read.
        if id(source) in self._links:
            return replace(self._links[id(source)], source=None, value=value)
        leaf = self.tensor(value)
        link = self._links[id(leaf)] = Link(source, leaf, leaf, value)
        if source is not None:
            self._check_owner(source)
            link.grad_role = grad_role(source)
            leaf.set_grad_leaf(link.grad_role in (True, None))
            if link.grad_role is FIRST_ORDER:
                leaf.set_grad_node(FIRST_ORDER)
            elif link.grad_role is None:
                link.tracer = self.tensor(value)
                link.tracer.set_grad_node(identity_node(leaf))
            self._links[id(source)] = link
        return link

    def tracer_for(self, tensor: Tensor) -> Tensor:
        """Return a tensor's tracer, capturing the tensor if this is its first use."""
        if tensor.impl.executor is self:
            return tensor
        self.touched[id(tensor)] = tensor
        # The lost-write check cannot see the reads of replays.
        lost_writes.mark_independent(tensor)
        if id(tensor) not in self._links:
            self.captured.append(self.link(tensor.spec, tensor))
        tracer = self._links[id(tensor)].tracer
        if tracer.shape is not tensor.shape:  # An argument that the function also reaches directly.
            plain(tracer.shape)
        return tracer

    def read_size(self, tensor: Tensor, name: str = "item", *, low: int | None = None) -> int:
        """Return the size that an integer scalar holds in each run. It is never below `low`."""
        if self.size_reader is None or not self.open:
            self.read(tensor)
        return self.size_reader(tensor.traced(), name, low)

    def grad_owner(self, tensor: Tensor, use: GradUse) -> Tensor:
        """Return a tensor's tracer, with the gradient that it would have here without `jit`."""
        tracer = self.tracer_for(tensor)
        link = self._links.get(id(tracer))
        if link is None or link.source is None:
            return tracer
        if link.grad_role is None:
            raise GradientError(
                "backward() inside a jit function reached a tensor that was computed outside "
                "it: compute that tensor inside, detach() it, or call backward() outside"
            )
        if use in ("reset", "add"):
            link.read_at = None
        elif use == "read" and link.read_at is None:
            link.read_at = value_of(tracer)
        if link.grad_use is None:
            link.grad_use = "reset" if use == "reset" else "read"
            if use != "reset" and link.source.stored_grad is not None:
                link.grad = self.link(tracer.spec, None)
                tracer.set_stored_grad(link.grad.tracer)
        return tracer

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Record the ops of a block."""
        was_open, self.open = self.open, True
        try:
            with setting(recording, self), setting(scope, self.guards or scope.get()):
                yield
        finally:
            self.open = was_open

    @contextmanager
    def with_origin(self, origin: Origin | None) -> Iterator[None]:
        """Attribute a block's commands to this origin, unless an outer block has set one."""
        before, self._given_origin = self._given_origin, self._given_origin or origin
        try:
            yield
        finally:
            self._given_origin = before

    def current_origin(self) -> Origin | None:
        return self._given_origin or caller()

    def close(self) -> None:
        """End the recording. Escaped tracers keep it alive, so it drops all real tensors."""
        self.open = False
        self.captured, self.touched, self._links, self.written = [], {}, {}, []
        self.observer = self.floats = self.size_reader = None

    def _check_owner(self, tensor: Tensor) -> None:
        owner = tensor.impl.executor
        if isinstance(owner, Recorder):
            raise_escaped()
        if self.engine is None:
            self.engine = owner.engine
        elif owner.engine is not self.engine:
            raise DeviceError(
                f"one function uses tensors of two engines, {self.engine} and {owner.engine}: "
                "move one with Tensor.to"
            )

    def apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[Data]:
        if (
            len(self.builder.commands) >= self.max_commands
            or len(self.builder.values) + len(specs) > self.max_values
        ):
            raise RecordingError(
                f"a tape has at most {MAX_LENGTH} commands and {MAX_ITEMS} values, and recording "
                "unrolls Python loops: use polytape.scan, or a shorter jit function in the loop"
            )
        values = [self._operand(x).value for x in operands]
        origin = self.builder.origin = self.current_origin()
        return [Recorded(self, v, origin) for v in self.builder.command(op, values, attrs, specs)]

    def apply_cached(self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs) -> None:
        """Return None, since a recorder runs shape inference for every op."""

    def _operand(self, x: Tensor | np.ndarray) -> Recorded:
        if not self.open:
            raise_escaped()
        if isinstance(x, np.ndarray):
            return Recorded(self, self.builder.constant(x.copy()))
        return Recorded(self, value_of(x.traced() if type(x) is Number else self.tracer_for(x)))

    def upload(self, array: np.ndarray) -> Data:
        return self._operand(array)

    def assign(self, tensor: Tensor, value: Tensor | np.ndarray) -> None:
        tensor.set_impl(self._operand(value))

    def read(self, tensor: Tensor, *request: object) -> NoReturn:
        if not self.open:
            raise_escaped()
        raise RecordingError(
            "a tensor has no value while a jit function is being recorded: return it and read it "
            "outside, branch with polytape.where or polytape.cond, or take an integer's item()"
        )

    export_dlpack = cuda_array_interface = read

    def raise_device_errors(self, tensor: Tensor) -> None:
        """Do nothing, since recorded ops have not run."""


def current_recorder() -> Recorder | None:
    """Return the recorder that is active in this thread, if any."""
    return cast("Recorder | None", recording.get())


@contextmanager
def recorded_as(name: str) -> Iterator[None]:
    """Label the commands that a block records, for importers of other formats.

    Profiles and listings show `name` in place of a source line.
    """
    if (recorder := current_recorder()) is None:
        yield
    else:
        with recorder.with_origin(Origin("", 0, sanitize(name))):
            yield


def unguarded(function: Callable[..., T], /, *arguments: Any) -> T:
    """Call a function that `jit` does not follow, for importers of other formats.

    Its ops and the tensors that it uses are recorded as usual, in about half the time. The Python
    state that it reads gets no guards, so it must read only what never changes, and must not call
    the user's code.
    """
    recorder = current_recorder()
    if recorder is None or recorder.observer is None:
        return function(*arguments)
    with setting(is_unguarded, True):
        return without_tracing(function, *arguments)


def stands_for(tensor: Tensor) -> Tensor:
    """Return the real tensor that a tracer replaces while recording. Return any other as it is."""
    recorder = current_recorder()
    link = None if recorder is None else recorder._links.get(id(tensor))
    return tensor if link is None or link.source is None else link.source


def raise_escaped() -> NoReturn:
    """Raise the error for a tracer that is used after its recording has ended."""
    raise RecordingError(
        "this tensor was made while a jit function was recorded, or a function of scan, cond or "
        "while_loop, and has no value outside it: return it from the function, or assign it to a "
        "tensor that was made before"
    )
