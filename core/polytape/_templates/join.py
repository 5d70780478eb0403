"""Joining many tensors, and splitting one into many. Each piece is copied by its own workgroups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lanes import BLOCK, across, has_vectors, suits_vectors
from polytape._templates.lines import Lines
from polytape._templates.map import workgroup_size

_PER_KERNEL = 32

# Copies one element, given the piece, and the element's position in that and in the whole.
_Move = Callable[[Sequence[Memory], int, Index, Index], None]


class _Piece(NamedTuple):
    value: int
    lines: Lines
    start: int


def join_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """For a command of `(*tensors, axis)`."""
    command = body.commands[-1]

    def move(memory: Sequence[Memory], piece: int, own: Index, in_whole: Index) -> None:
        memory[command.result].store(in_whole, Fused(body, memory).at(piece, own))

    return [Candidate("join", _parts(body, command.result, command.operands, move, limits))]


def split_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """For a command of `(tensor, axis)` whose results are its pieces."""
    command = body.commands[-1]
    (whole,) = command.operands

    def move(memory: Sequence[Memory], piece: int, own: Index, in_whole: Index) -> None:
        memory[piece].store(own, memory[whole].load(in_whole))

    return [Candidate("split", _parts(body, whole, command.results, move, limits))]


def _parts(
    body: Graph, joined: int, values: Sequence[int], move: _Move, limits: Limits
) -> tuple[Part, ...]:
    axis = body.commands[-1].attrs["axis"]
    whole = Lines.of(body.values[joined].shape, axis)
    pieces, start = [], 0
    for value in values:
        lines = Lines.of(body.values[value].shape, axis)
        pieces += [_Piece(value, lines, start)] * (lines.length > 0)
        start += lines.length

    # On a CPU, pieces that lie one after another are copied in vectors.
    vectors = (
        has_vectors(limits) and suits_vectors(body, whole.size) and whole.count == whole.stride
    )
    threads, block = (1, BLOCK) if vectors else (workgroup_size(limits),) * 2

    def copy(piece: _Piece, memory: Sequence[Memory], workgroup: Index) -> None:
        value, lines, start = piece
        if vectors:
            for _, flat in across(lines.size, workgroup, block):
                move(memory, value, flat, flat + start * whole.stride)
        else:
            with k.below(workgroup * threads + k.thread(), lines.size) as flat:
                line, position = lines.split(flat)
                move(memory, value, flat, whole.flat(line, position + start))

    def emit(batch: list[_Piece], memory: Sequence[Memory], workgroup: Index) -> None:
        for piece in batch:
            count = ceil_div(piece.lines.size, block)
            if workgroup.high >= 0 and workgroup.low < count:
                with k.within(workgroup, count) as own:
                    copy(piece, memory, own)
            workgroup -= count

    step = min(limits.bindings - 1, _PER_KERNEL)
    return tuple(
        Part(
            threads,
            sum(ceil_div(piece.lines.size, block) for piece in batch),
            functools.partial(emit, batch),
        )
        for batch in (pieces[i : i + step] for i in range(0, len(pieces), step))
    )
