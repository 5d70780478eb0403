"""Prologue and epilogue fusion: emits the pointwise ops of a fusion group inside a template.

group:     y = relu(matmul(exp(a), b))
prologue:  fused.at(exp_a, i) emits exp(load(a, i)) where the template needs an operand
epilogue:  fused.write([y], [i], {product: [total]}) emits store(y, i, relu(total))
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from polytape._base.dtypes import DType, is_half, uint32, widened
from polytape._base.errors import CompileError
from polytape._base.op import Elementwise, Gather, IndexMap, Position
from polytape._base.symbolic.sizes import hint
from polytape._kernel import control, narrow
from polytape._kernel.builder import current
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.instructions import WIDE, load_words, pack, store_words
from polytape._kernel.memory import Memory
from polytape._kernel.packed import packed_pair
from polytape._kernel.scalar import Scalar, constant
from polytape._tape.graph import Command, Graph

# An element of a tensor: the value's number, and a position in row-major order.
Element = tuple[int, Index]


def is_pointwise(command: Command) -> bool:
    """Return whether each result element depends on at most one element of each operand."""
    return isinstance(command.op.lowering, Elementwise | IndexMap | Position | Gather)


def anchors(body: Graph) -> list[Command]:
    """Return the commands that are not pointwise. They decide which template a group uses."""
    return [command for command in body.commands if not is_pointwise(command)]


def is_literal(graph: Graph, value: int) -> bool:
    """Return whether the value is a constant that kernels inline, so that it needs no binding."""
    return value in graph.constants and graph.constants[value].size == 1


def sources(graph: Graph, command: Command, flat: Index) -> list[Element]:
    """Return the operand elements that one result element of a pointwise command depends on."""
    lowering = command.op.lowering
    if isinstance(lowering, Gather):
        return gathered(
            graph, command, flat, lambda i, rows: Index.symbol(_row_key(graph, command, i), rows)
        )
    if isinstance(lowering, IndexMap) and lowering.source is not None:
        shape = graph.values[command.operands[0]].shape
        index = unflatten(flat, graph.values[command.result].shape)
        flat = flatten(lowering.source(index, shape, **command.attrs), shape)
    return [(operand, flat) for operand in command.operands]


def gathered(
    graph: Graph, gather: Command, flat: Index, row: Callable[[Element, int], Index]
) -> list[Element]:
    """Return the element of the indices and the element of the table for one result of a gather.

    `row(element, rows)` converts that element of the indices to a position along the gathered axis.
    """
    (table, indices), axis = gather.operands, gather.attrs["axis"]
    shape = graph.values[table].shape
    before, rows, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    i, which, j = unflatten(flat, (before, graph.values[indices].size, after))
    position = flatten([i, row((indices, which), rows), j], (before, rows, after))
    return [(indices, which), (table, position)]


def _row_key(graph: Graph, gather: Command, index: Element) -> tuple[Element, int]:
    """Return the key of the symbol for the row that a gather's index selects at run time."""
    return index, graph.values[gather.operands[0]].shape[gather.attrs["axis"]]


def leaves(
    graph: Graph,
    roots: Iterable[Element],
    follow: Callable[[Command], bool] = is_pointwise,
    behind: Callable[[Command, Index], list[Element]] | None = None,
) -> list[Element]:
    """Return the elements that the roots depend on, apart from literals.

    The search continues through the commands that `follow` accepts. `behind` replaces `sources`,
    for instance by a cached version.
    """
    stack, behind = list(roots), behind or functools.partial(sources, graph)
    seen, found = set(stack), []
    while stack:
        value, flat = stack.pop()
        command = graph.producers.get(value)
        if command is not None and follow(command):
            for element in behind(command, flat):
                count = len(seen)
                seen.add(element)  # Hashing an index is slow, so this is the only lookup.
                if len(seen) > count:
                    stack.append(element)
        elif not is_literal(graph, value):
            found.append((value, flat))
    return found


def contiguous(body: Graph, roots: Iterable[Element], symbol: Index) -> bool:
    """Return whether `symbol` has a stride of 1 or -1 in the largest input that the roots read."""
    reads = [element for element in leaves(body, roots) if element[0] not in body.producers]
    if not reads:
        return True
    _, flat = max(reads, key=lambda element: hint(body.values[element[0]].size))
    return flat.stride(symbol) in (1, -1)


def unpacked(words: Sequence[Scalar], position: int, dtype: DType) -> Scalar:
    """Return one of the 16-bit floats that these words hold."""
    word = words[position // 2]
    return Scalar(narrow.unpack((word >> 16 if position % 2 else word & 0xFFFF).term, dtype))


class Fused:
    """Computes any element of any value of a fusion group, including the ops that are fused in.

    A template reads its operands by `at`, which emits the prologue, and stores its results by
    `write`, which emits the epilogue.

    Attributes:
        body: The fusion group.
        memory: The array of each value, as `Part.emit` receives them.
        known: The results that the template has computed itself, by value. They need no position,
            because fusion ensures that they are read only where the template computes them.
    """

    def __init__(self, body: Graph, memory: Sequence[Memory], *, wide: bool = False) -> None:
        """With `wide`, which needs `async_copies`, eight 16-bit floats share one access."""
        self._wide = wide
        self.body = body
        self.memory = memory
        self.known: dict[int, Scalar] = {}
        self._streamed: set[int] = set()
        self._sources = functools.cache(functools.partial(sources, body))

    def at(self, value: int, flat: Index) -> Scalar:
        """Return the element of a value at a position in row-major order."""
        builder, element = current(), (value, flat)
        # An explicit stack, since a chain of ops can be of any length. An entry is an element, its
        # command, the elements that it needs, and those of their scalars that are ready.
        stack: list[tuple[Element, Command | None, list[Element], list[Scalar]]] = []
        while True:
            result = builder.recall(element)
            if result is None:
                command = None if element[0] in self.known else self.body.producers.get(element[0])
                stack.append((element, command, self._needs(command, element[1]), []))
            while stack:
                element, command, needs, operands = stack[-1]
                if result is not None:
                    operands.append(result)
                if len(operands) < len(needs):
                    element = needs[len(operands)]
                    if operands and command and isinstance(command.op.lowering, Gather):
                        self._bind_row(command, needs, operands[0])
                    break
                result = builder.keep(element, self._compute(element, command, operands))
                stack.pop()
            else:
                return result

    def _needs(self, command: Command | None, flat: Index) -> list[Element]:
        if command is None:
            return []
        if isinstance(command.op.lowering, Elementwise):  # This is cheaper than the cache.
            return [(operand, flat) for operand in command.operands]
        return self._sources(command, flat)

    def _bind_row(self, gather: Command, needs: list[Element], index: Scalar) -> None:
        """Give the symbol in the position of a gather's table element its run-time value."""
        builder, (index_element, table_element) = current(), needs
        if builder.recall(table_element) is None:
            key = _row_key(self.body, gather, index_element)
            builder.keep(key, builder.index(control.index(index, key[1])))

    def load(self, value: int, flat: Index) -> Scalar:
        """Load an element from memory. Aligned groups of four share one vec4 load."""
        element, lane = self._begin_load(value, flat)
        return element(lane)

    def loads(self, elements: Iterable[Element]) -> list[Element]:
        """Return the elements of inputs that these need, apart from those behind a gather."""

        def follow(command: Command) -> bool:
            return is_pointwise(command) and not isinstance(command.op.lowering, Gather)

        found = leaves(self.body, list(elements)[::-1], follow, self._needs)
        return [element for element in found if element[0] not in self.body.producers]

    def prefetch(self, elements: Iterable[Element]) -> None:
        """Issue the loads that these elements need, so that other work can hide their latency."""
        for value, flat in self.loads(elements):
            self._begin_load(value, flat)

    def stream(self, element: Element) -> None:
        """Note that the kernel reads the inputs behind this element only once."""
        if self._wide:
            self._streamed.update(value for value, _ in self.loads([element]))

    def _begin_load(self, value: int, flat: Index) -> tuple[Callable[[int], Scalar], int]:
        memory = self.memory[value]
        if self._is_wide(memory):
            chunk, lane = divmod(flat, WIDE)
            if chunk.terms and not lane.terms:
                words = self._chunk(value, chunk)
                return lambda i: unpacked(words, i, memory.dtype), lane.constant
        vec4, lane = divmod(flat, 4)
        is_scalar = lane.terms or not vec4.terms or memory.size % 4
        if value in self._streamed and memory.dtype == uint32 and not is_scalar:
            return self._chunk(value, vec4).__getitem__, lane.constant
        access = (flat, 1) if is_scalar else (vec4, 4)
        element = current().remember(("load", value, access), lambda: memory.begin_load(*access))
        return element, 0 if is_scalar else lane.constant

    def _chunk(self, value: int, chunk: Index) -> list[Scalar]:
        memory, key, once = self.memory[value], ("words", value, chunk), value in self._streamed
        return current().remember(key, lambda: load_words(memory, chunk, once=once))

    def words(self, values: Sequence[Scalar], dtype: DType) -> list[Scalar]:
        """Return the words that hold these values as pairs of 16-bit floats."""
        words = []
        for pair in zip(values[::2], values[1::2], strict=True):
            low, high = (narrow.unrounded(value.term, dtype) for value in pair)
            if self._wide and low is not None and high is not None:
                decoded = packed_pair(*pair, dtype)
                words.append(pack(Scalar(low), Scalar(high), dtype) if decoded is None else decoded)
            else:
                low, high = (narrow.pack(value.term, dtype) for value in pair)
                words.append(Scalar(low) | Scalar(high) << 16)
        return words

    def _is_wide(self, memory: Memory) -> bool:
        return self._wide and is_half(memory.dtype) and memory.size % WIDE == 0

    def store(self, value: int, flats: Sequence[Index], scalars: Sequence[Scalar]) -> None:
        """Store elements to memory. An aligned group of four becomes one vec4 store."""
        memory, vec4 = self.memory[value], flats[0] // 4
        if len(flats) == WIDE and self._wide:
            chunk = flats[0] // WIDE
            if self._is_wide(memory) and list(flats) == [chunk * WIDE + i for i in range(WIDE)]:
                store_words(memory, chunk, self.words(scalars, memory.dtype))
            else:
                self.store(value, flats[:4], scalars[:4])
                self.store(value, flats[4:], scalars[4:])
        elif list(flats) == [vec4 * 4 + lane for lane in range(4)] and memory.size % 4 == 0:
            memory.store4(vec4, scalars)
        else:
            for flat, element in zip(flats, scalars, strict=True):
                memory.store(flat, element)

    def write(
        self,
        outputs: Sequence[int],
        flats: Sequence[Index],
        given: Mapping[int, Sequence[Scalar]] | None = None,
        *,
        condition: Scalar | None = None,
    ) -> None:
        """Compute elements of the outputs, and then store them.

        Args:
            outputs: The values to store.
            flats: The positions to compute, in row-major order.
            given: For each result that the template has computed, its scalar at each position.
            condition: Nothing is stored where this is false.
        """
        computed = []
        for lane, flat in enumerate(flats):
            self.known.update({value: scalars[lane] for value, scalars in (given or {}).items()})
            computed.append([self.at(value, flat) for value in outputs])
        with control.when(condition):
            for value, scalars in zip(outputs, zip(*computed, strict=True), strict=True):
                self.store(value, flats, scalars)

    def _compute(self, element: Element, command: Command | None, operands: list[Scalar]) -> Scalar:
        value, flat = element
        dtype = self.body.values[value].dtype
        if value in self.known:
            return self.known[value].astype(dtype)
        if is_literal(self.body, value):
            return constant(self.body.constants[value].ravel()[0], dtype)
        if command is None:
            return self.load(value, flat)
        if isinstance(command.op.lowering, Position):
            return command.op.lowering.element(flat, **command.attrs).astype(dtype)
        if not isinstance(command.op.lowering, Elementwise):
            return operands[-1]
        return expression(self.body, command, operands)


def expression(graph: Graph, command: Command, operands: Sequence[Scalar]) -> Scalar:
    """Emit the code for one element of an elementwise command."""
    op, dtype = command.op, graph.values[command.result].dtype
    assert isinstance(op.lowering, Elementwise)
    try:
        result = op.lowering.expression(*operands, **command.attrs)
    except (TypeError, ValueError, OverflowError) as error:
        raise CompileError(
            f"the expression of {op.name} can use only polytape.kernel on its scalars: {error}"
        ) from error
    if not isinstance(result, Scalar) or result.dtype != widened(dtype):
        raise CompileError(
            f"the expression of {op.name} must give a {dtype} scalar, as its rule says: "
            "convert it with astype, or name another dtype by result="
        )
    return result.astype(dtype)
