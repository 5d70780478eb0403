"""Kernel templates. Each turns a fused group, given as a graph called `body`, into candidates."""

from __future__ import annotations

from polytape._base.op import Contraction, Reduction, Template
from polytape._device import Limits
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate
from polytape._templates.cpu import cpu_candidates
from polytape._templates.fused import anchors
from polytape._templates.map import map_part
from polytape._templates.matmul import matmul_candidates
from polytape._templates.matvec import matvec_candidates
from polytape._templates.reduce import reduce_candidates


def portable_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """The ways to run a group on any device, the most promising first."""
    return [*cpu_candidates(body, limits), *_for_any_device(body, limits)]


def _for_any_device(body: Graph, limits: Limits) -> list[Candidate]:
    match [command.op.lowering for command in anchors(body)]:
        case []:
            by_size: dict[int, list[int]] = {}
            for value in body.outputs:
                by_size.setdefault(body.values[value].size, []).append(value)
            return [Candidate("map", tuple(map_part(body, x, limits) for x in by_size.values()))]
        case [Contraction()]:
            return matmul_candidates(body, limits)
        case several if Contraction() in several:
            return matvec_candidates(body, limits)
        case [Reduction(), *_]:
            return reduce_candidates(body, limits)
        case [Template(candidates=candidates)]:
            return list(candidates(body, limits))
    return []
