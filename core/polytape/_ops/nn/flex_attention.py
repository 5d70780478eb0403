"""The op that written-out attention is compiled to: `softmax(score_mod(q @ k.T * scale)) @ v`.

Unlike `attention`, it hides nothing. A row of -inf gives NaN, and a weight of 0 times a NaN is NaN.
So it cannot skip the blocks that are masked.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, finfo, float32, named, widened
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._base.op import Template
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import check_type
from polytape._ops.nn.attention import (
    attention_reads,
    candidates_of,
    gqa_group_size,
    infer_attention,
    mask_of,
    problem_of,
)
from polytape._tape.graph import Graph
from polytape._templates.attention.score_mod import KINDS, MAX_MASKS, ScoreMod, ScoreStep
from polytape._templates.candidate import Candidate

Steps = Sequence[tuple[str, int, float, str]]

_PLAIN: dict[str, Any] = {"causal": False, "dropout": 0.0}
_STEP_DTYPES = ("float16", "bfloat16", "float32")
_MAX_STEPS = 32


def _infer(
    q: Spec,
    key: Spec,
    v: Spec,
    *masks: Spec,
    scale: float,
    score_mod: Steps,
    zeroes_nan: bool,
    heads_last: bool = False,
) -> Spec:
    check_type(zeroes_nan, bool)
    check_type(score_mod, tuple)
    shape, dtype = infer_attention(q, key, v, scale=scale, **_PLAIN)
    if len(masks) > MAX_MASKS or len(score_mod) > _MAX_STEPS:
        raise ArgumentError(f"takes at most {MAX_MASKS} masks and {_MAX_STEPS} steps")
    scores = (*shape[:-1], key.shape[-2])
    for mask in masks:
        if mask.dtype != bool_ and widened(mask.dtype) != widened(dtype):
            raise DTypeError(f"operands of {dtype} cannot take a mask of {mask.dtype}")
        if op.broadcast_shapes(mask.shape, scores) != scores:
            raise ShapeError(f"the mask {mask.shape} does not broadcast to the scores, {scores}")
    for step in score_mod:
        if not _is_step(step, masks, dtype):
            raise ArgumentError(f"{step!r} is no valid step for these operands")
    return infer_attention(q, key, v, scale=scale, heads_last=heads_last, **_PLAIN)


def _is_step(step: Any, masks: Sequence[Spec], dtype: DType) -> bool:
    if not isinstance(step, tuple) or tuple(map(type, step)) != (str, int, float, str):
        return False
    kind, mask, number, rounded_to = step
    if kind not in KINDS or math.isnan(number):
        return False
    if rounded_to not in (_STEP_DTYPES if widened(dtype) == float32 else (dtype.name,)):
        return False
    if kind in ("scale", "clamp"):
        return True
    return 0 <= mask < len(masks) and (masks[mask].dtype == bool_) == (kind == "fill")


def _reference(
    *operands: np.ndarray,
    scale: float,
    score_mod: Steps,
    zeroes_nan: bool,
    heads_last: bool = False,
) -> np.ndarray:
    (q, key, v), masks = (x.astype(np.float64) for x in operands[:3]), operands[3:]
    groups = [gqa_group_size(q.shape, x.shape) for x in (key, v)]
    key, v = (x.repeat(n, -3) if n > 1 else x for x, n in zip((key, v), groups, strict=True))
    scores = q @ key.mT * scale
    for kind, mask, number, dtype in score_mod:
        if kind == "scale":
            scores = (scores * number).astype(named(dtype))
        elif kind == "add":
            scores = (scores + masks[mask].astype(np.float64) * number).astype(named(dtype))
        elif kind == "fill":
            scores = np.where(masks[mask], scores, number)
        else:
            scores = np.maximum(scores, number)
        scores = scores.astype(np.float64)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    result = (np.where(np.isnan(weights), 0, weights) if zeroes_nan else weights) @ v
    return result.swapaxes(-3, -2) if heads_last else result


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    name, lowest = dtype.name, float(finfo(dtype).min)

    def sample(
        title: str, shapes: Sequence[Shape], masks: Any, steps: Steps, zeroes_nan: bool
    ) -> op.Sample:
        # Small integers make the scores exact, so that every device rounds them alike.
        q, key = (rng.integers(-2, 3, shape).astype(dtype) for shape in shapes[:2])
        operands = q, key, op.random_array(rng, shapes[2], dtype), *masks
        attrs = {"scale": 0.25, "score_mod": steps, "zeroes_nan": zeroes_nan}
        return op.Sample(title, operands, attrs, shapes[1][-2] + shapes[1][-1])

    # The second sequence is masked by the lowest float, and the third by -inf.
    padding = np.array([[0] * 50 + [lowest] * 20, [lowest] * 70, [-np.inf] * 70], dtype)
    add = (("add", 0, 1.0, name),)
    for zeroes_nan in (False, True):
        title, masks = "guarded" if zeroes_nan else "padded", [padding[:, None, None]]
        found = sample(title, [(3, 2, 40, 16), *[(3, 1, 70, 16)] * 2], masks, add, zeroes_nan)
        found.operands[0][0, 1, 5, 0] = found.operands[2][0, 0, 60, 3] = np.nan
        yield found

    masks = [np.tri(72, 136, -1, dtype=bool_), rng.integers(3, size=136).astype(widened(dtype))]
    wide = widened(dtype).name
    steps = ("fill", 0, -1024.0, name), ("add", 1, -1.0, wide), ("clamp", 0, -1025.0, wide)
    shapes = (4, 72, 32), (2, 136, 32), (2, 136, 32)
    yield sample("two-masks", shapes, masks, (*steps, ("scale", 0, 0.75, wide)), False)

    masks = [np.arange(600) < np.array([0, 400, 600])[:, None, None]]
    shapes = (3, 1, 16), (3, 600, 16), (3, 600, 16)
    decoding = sample("decoding", shapes, masks, (("fill", 0, -math.inf, name),), True)
    decoding.operands[1][1, 500], decoding.operands[2][1, 450, 2] = np.nan, np.inf
    yield decoding

    for queries in (1, 40):
        huge = sample(f"huge-values-{queries}", [(queries, 4), (40, 4), (40, 4)], [], (), False)
        huge.operands[0][:], huge.operands[2][:] = 0, -lowest / 4
        yield huge

    special = sample("special", [(5, 2), (3, 2), (3, 2)], [], (), False)
    special.operands[0][:] = [[np.inf, 0], [-np.inf, 0], [0, np.nan], [1, 0], [0, 1]]
    special.operands[1][:] = [[1, 0], [1, 1], [2, 2]]
    yield special


def _reads(q: Spec, key: Spec, v: Spec, *masks: Spec) -> tuple[int, ...]:
    """A mask that the queries share is read again for each of them."""
    queries = hint(q.shape[-2])
    is_shared = (hint(math.prod(mask.shape[-2:-1])) < queries for mask in masks)
    return *attention_reads(q, key)[:3], *(queries if x else 1 for x in is_shared)


def _candidates(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    command = body.commands[-1]
    problem = problem_of(body, command.operands[:4], command.result)
    steps = [ScoreStep(*step) for step in command.attrs["score_mod"]]
    later_masks = [mask_of(problem, value) for value in command.operands[4:]]
    score_mod = ScoreMod(steps, later_masks, command.attrs["zeroes_nan"])
    return candidates_of(replace(problem, score_mod=score_mod), limits)


# Its operands are the query, the key, the value and the masks. `score_mod` holds `ScoreStep`s.
flex_attention = op.Op(
    "flex_attention", _infer, _reference, Template(_candidates, _reads), _samples
)
