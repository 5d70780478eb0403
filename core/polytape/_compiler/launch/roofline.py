"""Counts the bytes and the FLOPs of each step, from which a profile computes its roofline."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from polytape._base.dtypes import DType
from polytape._base.op import Contraction, Gather
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.graph.commands import updates_in_place
from polytape._compiler.launch.lower import LoweredCandidate, accessed_values
from polytape._kernel import ir
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import Call
from polytape._templates.fused import is_pointwise

# For each attention op: the query's position among the operands, and how many of its matmuls run
# over the keys' features and over the values' features.
_ATTENTION = {"attention": (0, 1, 1), "flex_attention": (0, 1, 1), "attention_gradient": (1, 3, 2)}
_RNG_OPERANDS = 3


class Counts(NamedTuple):
    """The work of one step.

    Attributes:
        bytes: The bytes that it loads and stores. An element counts once, however often it is read.
        flops: Two for each multiply-add of a matmul or of attention.
        dtype: The dtype of those multiplications.
        masked: A mask may let it skip some of this work.
    """

    bytes: int
    flops: int = 0
    dtype: DType | None = None
    masked: bool = False


def count_work(body: Graph, candidate: LoweredCandidate) -> dict[ir.KernelBody | Call, Counts]:
    """Return the counts for each kernel body and library call of a candidate."""
    needed, total, shares = _needed_elements(body), count_flops(body), _flop_shares(candidate)

    def moved_bytes(work: ir.KernelBody | Call, value: int) -> int:
        spec = candidate.specs[value]
        nbytes = _smaller(needed.get(value, spec.size), spec.size) * spec.dtype.itemsize
        if isinstance(work, Call):
            return nbytes
        access = work.accesses[value]
        if not is_static((nbytes, access.low, access.high)):
            return nbytes
        return _smaller(nbytes, (access.high - access.low + 1) * access.dtype.itemsize)

    counts = {}
    for work, share in zip(candidate.work, shares, strict=True):
        nbytes = sum(moved_bytes(work, v) for values in accessed_values(work) for v in values)
        counts[work] = Counts(nbytes)
        if share:
            counts[work] = total._replace(bytes=nbytes, flops=total.flops * share // sum(shares))
    return counts


def _needed_elements(body: Graph) -> dict[int, int]:
    """Return how many elements of each value the body needs. A slice or a gather needs few."""
    needed = Counter({value: body.values[value].size for value in body.outputs})
    for command in reversed(body.commands):
        sizes = [body.values[value].size for value in command.operands]
        if updates_in_place(command):
            sizes[0], needed[command.result] = 0, sizes[-1]
        elif command.op.name == "lookup" or isinstance(command.op.lowering, Gather):
            sizes[0] = needed[command.result]
        elif is_pointwise(command):
            sizes = [needed[command.result]] * len(sizes)
        for value, size in dict(zip(command.operands, sizes, strict=True)).items():
            needed[value] = _smaller(needed[value] + size, body.values[value].size)
    return needed


def count_flops(body: Graph) -> Counts:
    """Return the counts of a body's matmul or attention, without bytes."""
    for command in body.commands:
        if isinstance(command.op.lowering, Contraction):
            left = body.values[command.operands[0]]
            return Counts(0, 2 * body.values[command.result].size * left.shape[-1], left.dtype)
        if command.op.name in _ATTENTION and command.op is registry[command.op.name]:
            return _attention_flops(body, command)
    return Counts(0)


def _attention_flops(body: Graph, command: Command) -> Counts:
    query_position, key_matmuls, value_matmuls = _ATTENTION[command.op.name]
    query, key, value, *extras = (body.values[v] for v in command.operands[query_position:])
    result, queries, keys = body.values[command.result], query.shape[-2], key.shape[-2]
    heads = math.prod(result.shape[:-1]) // (queries or 1)
    scores = queries * keys
    if command.attrs.get("causal"):
        triangle = _smaller(queries, keys)
        scores = triangle * (triangle + 1) // 2 + (queries - triangle) * keys
    per_score = key_matmuls * key.shape[-1] + value_matmuls * value.shape[-1]
    has_mask = len(extras) > (_RNG_OPERANDS if command.attrs.get("dropout") else 0)
    masked = has_mask and command.op.name == "attention"
    return Counts(0, 2 * heads * scores * per_score, key.dtype, masked)


def _flop_shares(candidate: LoweredCandidate) -> list[int]:
    """Return each step's share of the FLOPs. Steps that pack operands or add partial sums get 0."""
    bodies = [work for work in candidate.work if isinstance(work, ir.KernelBody)]
    if len(bodies) < len(candidate.work) or not bodies:
        return [int(isinstance(work, Call)) for work in candidate.work]
    main = max(bodies, key=lambda x: hint(x.workgroups) * x.threads * max(hint(x.iterations), 1))
    # Over a tensor that is larger than a binding, the main part is several bodies with one output.
    written = accessed_values(main)[1]
    return [hint(body.workgroups) if accessed_values(body)[1] == written else 0 for body in bodies]


def _smaller(a: int, b: int) -> int:
    """Return the one that is smaller in the example. These counts are only shown."""
    return min(a, b, key=hint)
