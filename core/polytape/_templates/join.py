"""Concatenation of many tensors: each has its own workgroups, which copy it to its place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.map import workgroup_size

_PER_KERNEL = 32


class _Piece(NamedTuple):
    value: int
    lines: Lines
    start: int


def join_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """For a command of `(*tensors, axis)`."""
    command, threads = body.commands[-1], workgroup_size(limits)
    whole = Lines.of(body.values[command.result].shape, command.attrs["axis"])
    pieces, start = [], 0
    for value in command.operands:
        lines = Lines.of(body.values[value].shape, command.attrs["axis"])
        pieces += [_Piece(value, lines, start)] * (lines.length > 0)
        start += lines.length

    def emit(batch: list[_Piece], memory: Sequence[Memory], workgroup: Index) -> None:
        for value, lines, start in batch:
            count = ceil_div(lines.size, threads)
            if workgroup.high >= 0 and workgroup.low < count:
                with (
                    k.within(workgroup, count) as own,
                    k.below(own * threads + k.thread(), lines.size) as flat,
                ):
                    line, position = lines.split(flat)
                    element = Fused(body, memory).at(value, flat)
                    memory[command.result].store(whole.flat(line, position + start), element)
            workgroup -= count

    step = min(limits.bindings - 1, _PER_KERNEL)
    parts = [
        Part(
            threads,
            sum(ceil_div(piece.lines.size, threads) for piece in batch),
            functools.partial(emit, batch),
        )
        for batch in (pieces[i : i + step] for i in range(0, len(pieces), step))
    ]
    return [Candidate("join", tuple(parts))]
