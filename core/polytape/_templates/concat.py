"""Concatenation and its inverse, split. Each piece is copied by its own range of workgroups.

if workgroup < n0:        copy a block of piece 0
elif workgroup < n0 + n1: copy a block of piece 1, and so on
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polytape._base.symbolic.bounds import always_at_most, always_less
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.cpu.simd import BLOCK, benefits_from_simd, has_simd, simd_range
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines

_PIECES_PER_KERNEL = 32

# Copies one element, given the piece and the element's positions in the piece and in the whole.
_Copy = Callable[[Sequence[Memory], int, Index, Index], None]


class _Piece(NamedTuple):
    value: int
    lines: Lines
    start: int


def concat_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernel for a group that ends in a command of `(*tensors, axis)`."""
    command = body.commands[-1]

    def copy_element(
        memory: Sequence[Memory], piece: int, in_piece: Index, in_whole: Index
    ) -> None:
        memory[command.result].store(in_whole, Fused(body, memory).at(piece, in_piece))

    return [Candidate("join", _parts(body, command.result, command.operands, copy_element, spec))]


def split_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernel for a command of `(tensor, axis)` whose results are the pieces."""
    command = body.commands[-1]
    (whole,) = command.operands

    def copy_element(
        memory: Sequence[Memory], piece: int, in_piece: Index, in_whole: Index
    ) -> None:
        memory[piece].store(in_piece, memory[whole].load(in_whole))

    return [Candidate("split", _parts(body, whole, command.results, copy_element, spec))]


def _parts(
    body: Graph, joined: int, values: Sequence[int], copy_element: _Copy, spec: DeviceSpec
) -> tuple[Part, ...]:
    axis = body.commands[-1].attrs["axis"]
    whole = Lines.of(body.values[joined].shape, axis)
    pieces, start = [], 0
    for value in values:
        lines = Lines.of(body.values[value].shape, axis)
        if lines.length != 0:
            pieces.append(_Piece(value, lines, start))
        start += lines.length

    # On a CPU, pieces that are contiguous in the whole are copied with SIMD vectors.
    use_simd = (
        has_simd(spec) and benefits_from_simd(body, whole.size) and whole.count == whole.stride
    )
    threads, block = (1, BLOCK) if use_simd else (workgroup_size(spec),) * 2

    def copy(piece: _Piece, memory: Sequence[Memory], workgroup: Index) -> None:
        value, lines, start = piece
        if use_simd:
            for _, flat in simd_range(lines.size, workgroup, block):
                copy_element(memory, value, flat, flat + start * whole.stride)
        else:
            with k.below(workgroup * threads + k.thread(), lines.size) as flat:
                line, position = lines.split(flat)
                copy_element(memory, value, flat, whole.flat(line, position + start))

    def emit(batch: list[_Piece], memory: Sequence[Memory], workgroup: Index) -> None:
        for piece in batch:
            count = ceil_div(piece.lines.size, block)
            if not (always_less(workgroup.high, 0) or always_at_most(count, workgroup.low)):
                with k.within(workgroup, count) as relative:
                    copy(piece, memory, relative)
            workgroup -= count

    step = min(spec.bindings - 1, _PIECES_PER_KERNEL)
    return tuple(
        Part(
            threads,
            sum(ceil_div(piece.lines.size, block) for piece in batch),
            functools.partial(emit, batch),
        )
        for batch in (pieces[i : i + step] for i in range(0, len(pieces), step))
    )
