"""Kernel templates. Each turns a fusion group, given as a graph called `body`, into candidates."""

from __future__ import annotations

from polytape._base.op import Contraction, Decomposition, Reduction, Template
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate
from polytape._templates.cpu.select import cpu_candidates
from polytape._templates.elementwise import elementwise_part
from polytape._templates.fused import anchors
from polytape._templates.gemm.gemv import gemv_candidates
from polytape._templates.gemm.select import matmul_candidates
from polytape._templates.gemm.skinny import skinny_candidates
from polytape._templates.reduce.select import reduce_candidates


def portable_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the candidates that the templates offer for a body, the most promising first."""
    return [*cpu_candidates(body, spec), *_for_any_device(body, spec)]


def _for_any_device(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    match [command.op.lowering for command in anchors(body)]:
        case []:
            by_size: dict[int, list[int]] = {}
            for value in body.outputs:
                by_size.setdefault(body.values[value].size, []).append(value)
            return [
                Candidate("map", tuple(elementwise_part(body, x, spec) for x in by_size.values()))
            ]
        case [Contraction()]:
            return matmul_candidates(body, spec)
        case several if Contraction() in several:  # A GEMV with reductions in its prologue.
            return [*skinny_candidates(body, spec), *gemv_candidates(body, spec)]
        case [Reduction(), *_]:
            return reduce_candidates(body, spec)
        case [Template(candidates=candidates) | Decomposition(candidates=candidates)] if candidates:
            return list(candidates(body, spec))
    return []
