"""Turns the masks and biases of written-out attention into one mask, and keeps their meaning.

    where(causal, scores, -1e9) + padding    ->    mask = where(causal, 0, -1e9) + padding

The `attention` op differs from the written-out form in three ways, which ops on the mask, the
queries and the result make up for. None of those ops is as large as the scores.

- A row that is wholly masked by -inf is NaN when written out, and zeros from the op.
- A huge finite mask absorbs the scores in rounding. If it covers a row, the weights depend on the
  mask alone. The op adds in float32, where the mask of a narrower dtype absorbs nothing.
- A NaN among the masked values spreads when written out, since 0 times NaN is NaN. The op hides it.

Two differences remain for queries or keys that are not finite. With both a fill and a bias, such a
one makes a wholly masked row NaN even where the fill replaced its score. And a key whose product
with the query is -inf counts as masked. Also, a huge mask absorbs even scores of its own size.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import DType, finfo, widened
from polytape._compiler.graph.attention_pattern import Step
from polytape._compiler.graph.splice import record
from polytape._tape.graph import Graph
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import Tensor, call

# A score that is replaced by this or less is taken to have no weight. It is -10,000 in bfloat16.
_MASKED = -9984.0
_ABSORBING_SPACING = 8  # Where floats are this far apart, adding an ordinary score changes nothing.
_LOWEST = -1e30  # A finite mask that kernels can still scale without an overflow.

# Returns a mask or a bias of a step, in a shape that broadcasts to the op's scores.
Reader = Callable[[Step, int], Tensor]


class Masking(NamedTuple):
    """What the op takes for the steps, and what has to be done around it.

    Attributes:
        query_factor: For each row, 0 if its mask absorbs the scores, and otherwise 1.
        hides: Whether the op may skip values, so that it would miss a NaN among them.
        has_keys: For each row, whether any key is visible. The op gives zeros for the others.
        is_uniform: Whether those other rows should weigh all keys alike, rather than be NaN.
    """

    mask: Tensor | None = None
    query_factor: Tensor | None = None
    hides: bool = False
    has_keys: Tensor | None = None
    is_uniform: bool = False


def is_representable(graph: Graph, steps: Sequence[Step]) -> bool:
    """Return whether each number that replaces a score is too low to get any weight."""
    numbers = _replacements(steps)
    if _is_boolean(steps):
        return all(number <= _MASKED for number in numbers)
    # Next to a bias of its own size, a replaced score would have to keep a weight.
    return all(number <= _absorbing(graph, steps) for number in numbers)


def masking(
    graph: Graph, steps: Sequence[Step], read: Reader, dtype: DType, *, has_data: bool
) -> Masking:
    """Record the mask for operands of this dtype. `has_data` says that a bias may be no mask."""
    fills = [step for step in steps if step.kind == "fill"]
    if all(step.kind in ("identity", "scale") for step in steps):
        return Masking()
    conditions = (read(step, 0) if step.slot == 1 else ~read(step, 0) for step in fills)
    visible = functools.reduce(operator.and_, conditions) if fills else None
    if visible is not None and _is_boolean(steps):
        is_uniform = math.isfinite(_replacements(steps)[0])
        return Masking(visible, None, True, visible.any(-1, keepdims=True), is_uniform)

    # Subtracting each row's maximum changes no weight, and makes a row of -inf NaN.
    offsets = _of_zero_scores(graph, steps, read)
    offsets = offsets.astype(widened(offsets.dtype))
    top = offsets.max(-1, keepdims=True)
    is_absorbed = top <= _absorbing(graph, steps)
    mask = call("maximum", offsets - top, max(float(finfo(dtype).min), _LOWEST))
    if visible is not None:
        mask = call("where", visible | is_absorbed | call("isnan", top), mask, -math.inf)
    has_scores = ~is_absorbed
    if has_data:  # Its scores may be as large, as they are beside the squared norms in a distance.
        is_data = top > _lowest_bias(graph, steps)
        is_data = is_data if visible is None else is_data & visible.any(-1, keepdims=True)
        has_scores = has_scores | is_data
    return Masking(mask.astype(dtype), has_scores.astype(dtype), visible is not None)


def _lowest_bias(graph: Graph, steps: Sequence[Step]) -> float:
    """Return the offset at and below which a bias is `finfo.min`, and so certainly a mask."""
    last = max(i for i, step in enumerate(steps) if step.kind == "bias")
    dtype = graph.values[steps[last].command.result].dtype
    return 0.99 * float(finfo(dtype).min) * min(_scale_after(steps, last), 1)


def corrected(y: Tensor, means: Callable[[], Tensor], how: Masking, *, zeroes_nan: bool) -> Tensor:
    """Return the written-out result, given the op's. `means` records the mean of the values."""
    if not (how.hides or zeroes_nan):
        return y
    mean = means()
    unweighted = mean * 0  # What weights of zero give: NaN if the column has a NaN or an infinity.
    if how.hides:
        y = call("where", call("isfinite", y) & call("isnan", unweighted), unweighted, y)
    if how.has_keys is not None:
        y = call("where", how.has_keys, y, mean if how.is_uniform else math.nan)
    return call("where", call("isnan", y), unweighted, y) if zeroes_nan else y


def _scale_after(steps: Sequence[Step], position: int) -> float:
    return math.prod(step.number for step in steps[position + 1 :] if step.kind == "scale")


def _replacements(steps: Sequence[Step]) -> list[float]:
    """Return the numbers of the fills and clamps, as the softmax sees them."""
    replacing = (i for i, step in enumerate(steps) if step.kind in ("fill", "clamp"))
    return [steps[i].number * _scale_after(steps, i) for i in replacing]


def _is_boolean(steps: Sequence[Step]) -> bool:
    """Return whether the steps only scale the scores, and replace some by a single number."""
    only_fills = all(step.kind not in ("bias", "clamp") for step in steps)
    fills = [i for i, step in enumerate(steps) if step.kind == "fill"]
    # A later cast could turn the number into -inf.
    is_cast = bool(fills) and any(_narrows(step) for step in steps[fills[0] :])
    return only_fills and not is_cast and len(set(_replacements(steps))) <= 1


def _narrows(step: Step) -> bool:
    return step.command.op.name == "astype" and step.command.attrs["dtype"].itemsize < 4


def _absorbing(graph: Graph, steps: Sequence[Step]) -> float:
    """Return the highest offset that leaves nothing of the scores."""
    biases = [i for i, step in enumerate(steps) if step.kind == "bias"]
    if not biases:
        return _MASKED
    dtypes = (graph.values[step.command.result].dtype for step in steps[biases[-1] :])
    epsilon = max(float(finfo(dtype).eps) for dtype in dtypes)
    return min(-_ABSORBING_SPACING / epsilon, _MASKED) * _scale_after(steps, biases[-1])


def _of_zero_scores(graph: Graph, steps: Sequence[Step], read: Reader) -> Tensor:
    """Apply the steps to scores of zero, in the dtypes in which they were written."""
    first = steps[0].command.operands[steps[0].slot]
    x = as_tensor(np.zeros(1, graph.values[first].dtype))
    for step in steps:
        command = step.command
        if command.op.name != "reshape":
            operands = (
                x if i == step.slot else read(step, i) for i in range(len(command.operands))
            )
            x = record(command.op, *operands, **command.attrs)
    return x
