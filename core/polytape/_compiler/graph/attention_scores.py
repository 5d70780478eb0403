"""Turns what written-out attention does to its scores into the steps of `flex_attention`.

    where(causal, scores / 8, -1e9) + padding    ->    scale=0.125, score_mod=(fill, add)

Scores are not rounded before the first mask. From there on they are rounded as they were written,
since that decides what a huge mask leaves of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polytape._base.dtypes import DType, bool_
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.attention_pattern import Step, holds
from polytape._tape.graph import Graph
from polytape._templates.attention.score_mod import ScoreStep
from polytape._tensor.tensor import Tensor

# Returns an operand of a step, in a shape that broadcasts to the op's scores.
Reader = Callable[[Step, int], Tensor]


class Scores(NamedTuple):
    """The op's `scale`, its `score_mod` and its masks."""

    scale: float
    score_mod: tuple[tuple[str, int, float, str], ...]
    masks: list[Tensor]


def has_mask(step: Step) -> bool:
    return step.kind in ("bias", "fill")


def scores_of(graph: Graph, steps: Sequence[Step], read: Reader, dtype: DType) -> Scores:
    """Record the masks for a query of this dtype."""
    leading = list(itertools.takewhile(lambda step: step.kind in ("identity", "scale"), steps))
    masks = {step: _mask(step, read) for step in steps if has_mask(step)}
    # Kernels can stage the first mask in workgroup memory, if it has one of these dtypes.
    order = sorted(
        masks, key=lambda x: (masks[x].dtype not in (bool_, dtype), -hint(masks[x].size))
    )
    found = []
    for step in steps[len(leading) :]:
        command, mask = step.command, order.index(step) if step in masks else 0
        written = graph.values[command.result].dtype
        if step.kind == "bias":
            sign = -1.0 if command.op.name == "subtract" else 1.0
            found.append(ScoreStep("add", mask, sign, written.name))
        elif step.kind != "identity":
            found.append(ScoreStep(step.kind, mask, step.number, written.name))
        elif not holds(written, graph.values[command.operands[0]].dtype):
            found.append(ScoreStep("scale", 0, 1.0, written.name))
    scale = math.prod((step.number for step in leading if step.kind == "scale"), start=1.0)
    return Scores(scale, tuple((*step,) for step in found), [masks[step] for step in order])


def _mask(step: Step, read: Reader) -> Tensor:
    if step.kind == "bias":
        return read(step, 1 - step.slot)
    return read(step, 0) if step.slot == 1 else ~read(step, 0)
