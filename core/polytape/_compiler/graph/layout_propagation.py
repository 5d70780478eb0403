"""Layout propagation (transpose sinking): keeps the values between convolutions channels-last.

    before:  %2 = channels_first(%1);  %3 = relu(%2);  %4 = channels_last(%3);  matmul(%4, %w)
    after:   %3 = relu(%1);  matmul(%3, %w)

A value may get a `MemoryOrder`, and a second value that holds its elements in that order. An op
that computes works on such second values, so it stores its result in the same order. A view only
passes the order on, since the index arithmetic cancels the transposes around it. Any other op reads
its operands through a transposing view, which is always correct.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from polytape._base.dtypes import Shape, Spec, is_half
from polytape._base.op import Attrs, Elementwise, Gather
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.commands import (
    fixes_layout,
    is_concatenation,
    is_elementwise,
    is_reduction,
    is_view,
)
from polytape._compiler.graph.memory_order import Factor, MemoryOrder, order_of
from polytape._compiler.graph.simplify import simplify
from polytape._compiler.target import Target
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Command, Graph, GraphBuilder

_MARKERS = ("channels_last", "channels_first")
_AXIS_PRESERVING_VIEWS = ("slice", "spread", "roll", "broadcast_to")
_ALONG_AN_AXIS = ("join", "split")
_LONG_PIECE = 16  # So many elements fill a memory transaction.
_PIECES_PER_CORE = 4096  # So many transactions take about as long as a few launches.


def propagate_layouts(graph: Graph, target: Target) -> Graph:
    if not any(command.op.name in _MARKERS for command in graph.commands):
        return graph
    return simplify(_Propagator(graph, target.spec).run(), target)


def _is_transparent(command: Command) -> bool:
    """Return whether a memory order can pass through the command."""
    if command.op.name in _MARKERS or fixes_layout(command) or command.op.effects:
        return False
    is_pointwise = is_view(command) or is_elementwise(command)
    return is_pointwise or is_reduction(command) or command.op.name in _ALONG_AN_AXIS


def _near_convolutions(graph: Graph) -> set[int]:
    """Return the values that transparent ops connect to a convolution's input or output."""
    near: set[int] = set()
    for command in graph.commands:
        follows = _is_transparent(command) and not near.isdisjoint(command.operands)
        if follows or command.op.name == "channels_first":
            near.update(command.results)
    for command in reversed(graph.commands):
        leads = _is_transparent(command) and not near.isdisjoint(command.results)
        if leads or command.op.name == "channels_last":
            near.update(command.operands)
    return near


def _leading_only_to_results(graph: Graph) -> set[Command]:
    """Return the pointwise commands that only results depend on, which must be row-major."""
    found, needed_elsewhere = set(), set[int]()
    for command in reversed(graph.commands):
        is_pointwise = _is_transparent(command) and (is_view(command) or is_elementwise(command))
        if is_pointwise and command.result not in needed_elsewhere:
            found.add(command)
        else:
            needed_elsewhere.update(command.operands)
    return found


def _footprints(graph: Graph) -> list[int]:
    """Return for each value the size of the largest tensor that computing it has to load."""
    sizes = [hint(spec.size) for spec in graph.values]
    for command in graph.commands:
        if is_view(command) or is_elementwise(command):
            largest = max((sizes[value] for value in command.operands), default=0)
            sizes[command.result] = min(sizes[command.result], largest)
    return sizes


def _first_stage(x: Spec, axes: Shape, cores: int) -> Shape:
    """Return the axes to reduce in a kernel of their own, if any.

    A group norm reduces the positions and a few channels. A workgroup for each group reads only a
    piece of each pixel, so it is faster only if it saves launches on a small tensor or the pieces
    are long. Otherwise the positions go first, as columns.
    """
    last_kept = max((axis for axis in range(len(x.shape)) if axis not in axes), default=-1)
    early = tuple(axis for axis in axes if axis < last_kept)
    # A partial result in fp16 or bf16 would be rounded twice.
    if early == axes or is_half(x.dtype):
        return ()
    piece, length = math.prod(x.shape[last_kept + 1 :]), math.prod(x.shape[a] for a in axes)
    if length <= _PIECES_PER_CORE and x.size <= _PIECES_PER_CORE * cores:
        return ()
    is_efficient = piece >= _LONG_PIECE or x.size // piece <= _PIECES_PER_CORE * cores
    return () if piece % 4 == 0 and is_efficient and 2 * x.size >= length * cores else early


class _Reordered(NamedTuple):
    """A value of the new graph, of any shape, that holds an old value's elements in this order."""

    value: int
    order: MemoryOrder


class _Propagator:
    def __init__(self, graph: Graph, spec: DeviceSpec) -> None:
        self.graph, self.spec, self.builder = graph, spec, GraphBuilder()
        self.near, self.final = _near_convolutions(graph), _leading_only_to_results(graph)
        self.footprints = _footprints(graph)
        # Each old value is in at least one of these tables.
        self.plain = {value: self.builder.value(graph.values[value]) for value in graph.inputs}
        self.plain |= {value: self.builder.constant(x) for value, x in graph.constants.items()}
        self.reordered: dict[int, _Reordered] = {}

    def run(self) -> Graph:
        graph = self.graph
        for command in graph.commands:
            self.builder.origin = command.origin
            if not self._visit(command):
                self._keep(command)
        updates = {self.plain[state]: self._row_major(v) for state, v in graph.updates.items()}
        outputs = [self._row_major(value) for value in graph.outputs]
        return self.builder.finish((self.plain[value] for value in graph.inputs), outputs, updates)

    def _visit(self, command: Command) -> bool:
        """Rewrite the command, or return False if it stays as it is."""
        name = command.op.name
        if name in (*_MARKERS, "permute_dims"):
            return self._transpose(command)
        if not _is_transparent(command) or self.reordered.keys().isdisjoint(command.operands):
            return False
        if name == "reshape":
            self.reordered[command.result] = self.reordered[command.operands[0]]
            if command.operands[0] in self.plain:
                self._keep(command)
            return True
        if command in self.final:
            return False
        if is_view(command):
            return self._view(command)
        if is_reduction(command):
            return self._reduction(command)
        if isinstance(command.op.lowering, Elementwise):
            return self._elementwise(command)
        return self._along_axis(command)

    def _keep(self, command: Command) -> None:
        operands = [self._row_major(value) for value in command.operands]
        specs = [self.graph.values[value] for value in command.results]
        results = self.builder.command(command.op, operands, command.attrs, specs)
        self.plain.update(zip(command.results, results, strict=True))

    def _transpose(self, command: Command) -> bool:
        (operand,), result, name = command.operands, command.result, command.op.name
        shape, axes = self._shape(operand), _axes_of(command, len(self._shape(operand)))
        if operand in self.reordered:
            source, order = self.reordered[operand]
            factors = order.factors(shape)
        elif name in _MARKERS or (result in self.near and command not in self.final):
            source = self.plain[operand]
            factors = [Factor(axis, 0, size) for axis, size in enumerate(shape)]
        else:
            return False
        moved = order_of([replace(f, axis=axes.index(f.axis)) for f in factors or ()])
        if factors is not None and moved is None:
            self.plain[result] = self._reshape(source, self._shape(result))
            if command.attrs.get("dense") and self._is_concatenated_for_matrix_units(operand):
                self.plain[result] = self._add("laid_out", self.plain[result], {})
            return True
        self.plain[result] = self._permute(self._row_major(operand), axes)
        if name != "channels_last":
            if moved is not None:
                self.reordered[result] = _Reordered(source, moved)
        elif command.attrs["dense"]:
            self.plain[result] = self._add("laid_out", self.plain[result], {})
        return True

    def _is_concatenated_for_matrix_units(self, old: int) -> bool:
        """Selects look cheap enough to inline, but a GEMM cannot copy them asynchronously."""
        producer, is_narrow = self.graph.producers.get(old), is_half(self.graph.values[old].dtype)
        if producer is None or not (is_narrow and self.spec.matrix_units):
            return False
        return is_concatenation(self.graph, producer)

    def _view(self, command: Command) -> bool:
        (operand,), shape = command.operands, self._shape(command.result)
        axes = self.reordered[operand].order.axis_order(self._shape(operand))
        if axes is None:
            return False
        added = len(shape) - len(axes)
        if command.op.name == "slide":  # The taps go before the first axis that slides.
            first = len(axes) - added
            position = min(axes.index(axis) for axis in range(first, len(axes)))
            axes = [axis + added if axis >= first else axis for axis in axes]
            axes[position:position] = range(first, first + added)
        elif command.op.name in _AXIS_PRESERVING_VIEWS:
            axes = [*range(added), *(axis + added for axis in axes)]
        else:
            return False
        self._keep(command)
        order = MemoryOrder.of(shape, axes)
        if order is not None:
            self.reordered[command.result] = _Reordered(self._stored(command.result, order), order)
        return True

    def _dominant(self, operands: Sequence[int]) -> int:
        """Return the operand that would be the most expensive to read transposed."""
        return max(operands, key=lambda value: (self.footprints[value], value in self.reordered))

    def _elementwise(self, command: Command) -> bool:
        dominant = self.reordered.get(self._dominant(command.operands))
        if dominant is None:
            return False
        operands = [self._stored(value, dominant.order) for value in command.operands]
        spec = self.graph.values[command.result]._replace(shape=dominant.order.stored_shape)
        (result,) = self.builder.command(command.op, operands, command.attrs, [spec])
        self.reordered[command.result] = _Reordered(result, dominant.order)
        return True

    def _reduction(self, command: Command) -> bool:
        (operand,), reduced = command.operands, command.attrs["axes"]
        value, order = self.reordered[operand]
        factors = order.factors(self._shape(operand))
        if factors is None:
            return False
        value = self._reshape(value, tuple(factor.size for factor in factors))
        axes = tuple(i for i, factor in enumerate(factors) if factor.axis in reduced)
        early = _first_stage(hint(self.builder.values[value]), axes, self.spec.cores)
        if early:
            (value,) = self.builder.command(command.op, [value], {"axes": early})
            axes = tuple(axis - len(early) for axis in axes[len(early) :])
        (value,) = self.builder.command(command.op, [value], {"axes": axes})
        self._define(command.result, value, order_of([f for f in factors if f.axis not in reduced]))
        return True

    def _along_axis(self, command: Command) -> bool:
        """Rewrite a gather, a concatenation or a split."""
        is_gather, axis = isinstance(command.op.lowering, Gather), command.attrs["axis"]
        tensors = command.operands[:1] if is_gather else command.operands
        largest = self._dominant(tensors)
        if largest not in self.reordered:
            return False
        axes = self.reordered[largest].order.axis_order(self._shape(largest))
        if axes is None:
            return False
        operands = []
        for value in tensors:
            shape = self._shape(value)
            stored = self._stored(value, MemoryOrder.of(shape, axes))
            operands.append(self._reshape(stored, tuple(shape[a] for a in axes)))
        operands += map(self._row_major, command.operands[len(tensors) :])
        position = axes.index(axis)
        results = self.builder.command(command.op, operands, {**command.attrs, "axis": position})
        if is_gather:  # The axes of the indices take the place of the gathered one.
            count = len(self._shape(command.operands[1]))
            axes = [a + count - 1 if a > axis else a for a in axes]
            axes[position : position + 1] = range(axis, axis + count)
        for old, new in zip(command.results, results, strict=True):
            self._define(old, new, MemoryOrder.of(self._shape(old), axes))
        return True

    def _define(self, old: int, new: int, order: MemoryOrder | None) -> None:
        if order is None:
            self.plain[old] = self._reshape(new, self._shape(old))
        else:
            self.reordered[old] = _Reordered(new, order)

    def _row_major(self, old: int) -> int:
        """Return the new value that equals an old one."""
        if old not in self.plain:
            value, order = self.reordered[old]
            inverse = [order.order.index(factor) for factor in range(len(order.order))]
            value = self._permute(self._reshape(value, order.stored_shape), inverse)
            return self._reshape(value, self._shape(old))
        return self.plain[old]

    def _stored(self, old: int, order: MemoryOrder | None) -> int:
        """Return a new value with the elements of an old one in the given order."""
        if order is None:
            return self._row_major(old)
        if old in self.reordered and self.reordered[old].order == order:
            return self._reshape(self.reordered[old].value, order.stored_shape)
        return self._permute(self._reshape(self._row_major(old), order.sizes), order.order)

    def _shape(self, old: int) -> Shape:
        return self.graph.values[old].shape

    def _reshape(self, value: int, shape: Shape) -> int:
        if self.builder.values[value].shape == shape:
            return value
        return self._add("reshape", value, {"shape": shape})

    def _permute(self, value: int, axes: Sequence[int]) -> int:
        return self._add("permute_dims", value, {"axes": tuple(axes)})

    def _add(self, name: str, operand: int, attrs: Attrs) -> int:
        return self.builder.command(registry[name], [operand], attrs)[0]


def _axes_of(transpose: Command, rank: int) -> tuple[int, ...]:
    if transpose.op.name == "channels_last":
        return (0, *range(2, rank), 1)
    if transpose.op.name == "channels_first":
        return (0, rank - 1, *range(1, rank - 1))
    return transpose.attrs["axes"]
