"""What each template declares about the producers that may be fused into its loads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from polytape._base.op import Contraction, Reduction, Template
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import ceil_div
from polytape._templates.elementwise import workgroup_size
from polytape._templates.gemm import gemv_config
from polytape._templates.gemm.problem import Matmul

_GEMM_TILE = 32  # A tiled GEMM reads an operand once for about so many rows of the other one.
# A GEMV runs its prologue while it waits for the matrix, so only one part in so many takes time.
_GEMV_OVERLAP = 16
# A kernel's loops keep a broadcast operand in registers, so about so many threads evaluate it.
_LOOP_INVARIANT_REPEATS = 128


@dataclass(frozen=True)
class Prologue:
    """The producers that a template takes, and how often it evaluates them.

    Attributes:
        reads: How often each element of each operand is evaluated. The last number also applies to
            all later operands. If there are none, the template takes no producers.
        max_repeats: A bound on how often any one element is evaluated, if the template has one.
        accepts_reductions: Given a body with reductions before the op, returns whether the template
            can run it. None if it never can.
        reduction_repeats: How often it runs each of those reductions.
    """

    reads: tuple[int, ...] = ()
    max_repeats: int | None = None
    accepts_reductions: Callable[[Graph, DeviceSpec], bool] | None = None
    reduction_repeats: int = 1

    def reads_of(self, operand: int) -> int:
        return self.reads[min(operand, len(self.reads) - 1)] if self.reads else 1


def prologue_of(body: Graph, spec: DeviceSpec) -> Prologue:
    """Return the declaration for a body of one op, which is not elementwise, and its views."""
    command = body.commands[-1]
    match None if command.op.effects else command.op.lowering:
        case Reduction():
            return Prologue((1,))
        case Contraction():
            return _matmul_prologue(body, spec)
        case Template(reads=reads):
            if callable(reads):
                reads = reads(*(body.values[operand] for operand in command.operands))
            return Prologue(reads, _LOOP_INVARIANT_REPEATS)
    return Prologue()


def _matmul_prologue(body: Graph, spec: DeviceSpec) -> Prologue:
    matmul = Matmul.of(body)
    assert matmul is not None
    configs = gemv_config.configs(matmul, spec, costly_vectors=True)
    if not configs:
        return Prologue(tuple(ceil_div(hint(size), _GEMM_TILE) for size in (matmul.n, matmul.m)))
    repeats = ceil_div(configs[0].vector_evaluations, _GEMV_OVERLAP)
    reads = (repeats, 1) if gemv_config.operands(matmul)[0].left else (1, repeats)
    # A value for a whole vector, such as a norm's scale, is evaluated once by each of its threads.
    max_repeats = repeats * workgroup_size(spec) // configs[0].chunk
    return Prologue(reads, max_repeats, gemv_config.accepts_reductions, repeats)
