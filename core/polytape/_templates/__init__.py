"""Kernel templates. Each turns a fused group, given as a graph called `body`, into candidates."""

from __future__ import annotations

from polytape._base.op import Contraction, Reduction, Template
from polytape._device import Limits
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate
from polytape._templates.fused import anchors
from polytape._templates.map import map_part
from polytape._templates.matmul import matmul_candidates
from polytape._templates.reduce import reduce_candidates


def portable_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """The ways to run a group on any device, the most promising first."""
    match [command.op.lowering for command in anchors(body)]:
        case []:
            return [Candidate("map", (map_part(body, body.outputs, limits),))]
        case [Reduction(), *_]:
            return reduce_candidates(body, limits)
        case [Contraction()]:
            return matmul_candidates(body, limits)
        case [Template(candidates=candidates)]:
            return list(candidates(body, limits))
    return []
