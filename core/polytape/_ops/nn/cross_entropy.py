"""The cross-entropy and negative log-likelihood losses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32, int64, kind
from polytape._base.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from polytape._ops.arguments import as_integer, check_type, unwrap_scalar
from polytape._ops.checks import check_range
from polytape._ops.elementwise.casts import in_float32, upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import exp, log
from polytape._ops.nn.losses import reduce_loss
from polytape._ops.nn.softmax import log_softmax, subtract_max
from polytape._ops.ranges import positions
from polytape._ops.shape.views import broadcast_to, permute_dims
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.dispatch import as_operand, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor


def _infer_pick(scores: Spec, labels: Spec, *, ignore_index: int) -> Spec:
    check_type(ignore_index, int)
    if len(scores.shape) != 2 or labels.shape != scores.shape[:1] or not scores.shape[1]:
        raise ShapeError(
            f"takes (N, C) scores and (N,) labels, not {scores.shape} and {labels.shape}"
        )
    bounds = np.iinfo(op.check_kinds("i", labels))
    if not bounds.min <= ignore_index <= bounds.max or scores.shape[1] > bounds.max:
        raise DTypeError(
            f"labels of {labels.dtype} cannot hold {scores.shape[1]} classes "
            f"and an ignore_index of {ignore_index}"
        )
    return Spec(labels.shape, op.check_kinds("f", scores))


def _pick_reference(scores: np.ndarray, labels: np.ndarray, *, ignore_index: int) -> np.ndarray:
    in_range = (labels >= 0) & (labels < scores.shape[1])
    picked = scores[np.arange(len(labels)), np.where(in_range, labels, 0)]
    return np.where(labels == ignore_index, 0, np.where(in_range, picked, np.nan))


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    attrs = {"ignore_index": -100}
    for rows, classes, label_type in ((17, 10, int64), (4, 300, int32), (0, 3, int32)):
        labels = rng.integers(classes, size=rows).astype(label_type)
        labels[1:2] = -100
        scores = op.random_array(rng, (rows, classes), dtype) * 3
        yield op.Sample(f"{rows}x{classes}", (scores, labels), attrs, classes, smooth=True)
    scores = np.array(
        [[1000, 0, -1000], [-np.inf, 0, 1], [0, 1, 2], [0, 1, 2], [np.nan] * 3, [np.inf, 0, 1]],
        dtype,
    )
    yield op.Sample("special", (scores, np.array([1, 1, 3, -1, -100, 1], int32)), attrs, 3, scale=3)


@op.composite(rule=_infer_pick, reference=_pick_reference, samples=_samples)
def _pick(scores: Tensor, labels: Tensor, *, ignore_index: int) -> Tensor:
    """Return each row's score for its label: 0 if it is ignored, and NaN if it is out of range."""
    classes = scores.shape[1]
    one_hot = positions.apply(size=classes, dtype=labels.dtype) == labels.reshape(labels.size, 1)
    picked = where((labels >= 0) & (labels < classes), where(one_hot, scores, 0).sum(1), math.nan)
    return where(labels == ignore_index, 0, picked)


def _cross_entropy_reference(
    scores: np.ndarray, labels: np.ndarray, *, ignore_index: int
) -> np.ndarray:
    shifted = scores.astype(np.float64) - scores.max(1, keepdims=True)
    totals = np.logaddexp.reduce(shifted, axis=1, keepdims=True)
    return _pick_reference(totals - shifted, labels, ignore_index=ignore_index)


@op.composite(rule=_infer_pick, reference=_cross_entropy_reference, samples=_samples)
@in_float32
def _cross_entropy(scores: Tensor, labels: Tensor, *, ignore_index: int) -> Tensor:
    shifted = subtract_max(scores, 1)
    losses = log(exp(shifted).sum(1)) - _pick(shifted, labels, ignore_index=ignore_index)
    return where(labels == ignore_index, 0, losses)


@_cross_entropy.gradient
def _cross_entropy_vjp(
    grad: Tensor, scores: Tensor, labels: Tensor, *, ignore_index: int
) -> tuple[Tensor, None]:
    """Return softmax minus the one-hot label, which reuses the reductions of the forward pass."""
    exps, column = exp(subtract_max(upcast_half(scores), 1)), labels.reshape(labels.size, 1)
    grad = where(column == ignore_index, 0, upcast_half(grad).reshape(labels.size, 1))
    one_hot = positions.apply(size=scores.shape[1], dtype=labels.dtype) == column
    return exps * (grad / exps.sum(1)[:, None]) - where(one_hot, grad, 0), None


class _Classification(NamedTuple):
    """A loss's arguments, flattened to one row of scores for each loss of the result's `shape`."""

    scores: Tensor
    target: Tensor
    weight: Tensor | None
    shape: Shape
    dtype: DType

    def weighted(self, losses: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """Return the losses times their class weights, and the divisor of their mean."""
        if self.weight is None:
            return losses, (self.target != ignore_index).astype(losses.dtype).sum()
        table = broadcast_to(self.weight.astype(losses.dtype), self.scores.shape)
        label_weights = _pick(table, self.target, ignore_index=ignore_index)
        return losses * label_weights, label_weights.sum()


def _flatten_arguments(
    name: str, input: ArrayLike, target: ArrayLike, weight: ArrayLike | None, ignore_index: int
) -> _Classification:
    """Validate the arguments of a classification loss, and flatten them."""
    host = as_operand(target)
    scores, target, *weights = as_tensors(input, host, *([] if weight is None else [weight]))
    if not scores.ndim or kind(scores.dtype) != "f":
        raise DTypeError(f"{name}: the scores must be floats with an axis, not {scores.spec}")
    axis = min(scores.ndim - 1, 1)
    classes, shape = scores.shape[axis], (*scores.shape[:axis], *scores.shape[axis + 1 :])
    is_soft = kind(target.dtype) == "f"
    if target.shape != (scores.shape if is_soft else shape):
        raise ShapeError(
            f"{name}: scores of {scores.shape} need integer labels of {shape} or "
            f"probabilities of {scores.shape}, not {target.spec}"
        )
    if weights and weights[0].shape != (classes,):
        raise ShapeError(f"{name}: the weight must be ({classes},), not {weights[0].shape}")
    if not is_soft and isinstance(host, np.ndarray):
        wrong = host[((host < 0) | (host >= classes)) & (host != ignore_index)]
        if wrong.size:
            raise IndexingError(f"{name}: the label {wrong[0]} is not one of {classes} classes")
    elif not is_soft:
        labels = target.astype(int32) if kind(target.dtype) == "b" else target
        message = f"{name}: a label is neither one of {classes} classes nor the ignore_index"
        valid = {"low": 0, "high": classes - 1, "ignore": ignore_index}
        check_range(labels, **valid, error=IndexingError, message=message)

    def rows(x: Tensor) -> Tensor:
        if x.ndim > 2:
            x = permute_dims(x, (0, *range(2, x.ndim), 1))
        return x.reshape(math.prod(shape), classes)

    target = rows(target) if is_soft else target.reshape(target.size)
    if not is_soft and target.dtype not in (int32, int64):
        target = target.astype(int32 if target.dtype.itemsize < 4 else int64)
    return _Classification(
        rows(upcast_half(scores)), target, next(iter(weights), None), shape, scores.dtype
    )


@_cross_entropy.function
@casts_to_float32
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy between unnormalized scores (logits) and a target.

    Args:
        input: Scores of shape `(C,)` or `(N, C, ...)`.
        target: Integer class labels, in the shape of `input` without the class axis, or class
            probabilities in the shape of `input`.
        weight: An optional weight for each class.
        ignore_index: A label that contributes neither to the loss nor to the mean's divisor.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.

    Raises:
        IndexingError: A label is out of range. For labels in a tensor, the engine's next read
            raises it.

    Example:
        >>> round(nn.functional.cross_entropy([[0.0, 0.0]], [1]).item(), 3)
        0.693
    """
    label_smoothing = unwrap_scalar(label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(
            f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        )
    ignore_index = as_integer(ignore_index, "cross_entropy: ignore_index")
    flat = _flatten_arguments("cross_entropy", input, target, weight, ignore_index)
    scores, target, weight, shape, dtype = flat
    if kind(target.dtype) == "f":
        mixed = target * (1 - label_smoothing) + label_smoothing / scores.shape[1]
        losses = -(log_softmax(scores) * (mixed if weight is None else mixed * weight)).sum(1)
        return reduce_loss(losses.reshape(shape), reduction, dtype, "cross_entropy")
    losses = _cross_entropy.apply(scores, target, ignore_index=ignore_index)
    losses, total = flat.weighted(losses, ignore_index)
    if label_smoothing:
        uniform_loss = -(log_softmax(scores) * (1 if weight is None else weight)).mean(1)
        uniform_loss = where(target == ignore_index, 0, uniform_loss)
        losses = losses * (1 - label_smoothing) + uniform_loss * label_smoothing
    return reduce_loss(losses.reshape(shape), reduction, dtype, "cross_entropy", total)


@casts_to_float32
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log-likelihood of integer class labels.

    `input` holds log-probabilities. The other arguments are those of `cross_entropy`.
    """
    labels = as_operand(target)
    if kind(labels.dtype) == "f":
        raise DTypeError(f"nll_loss: the labels must be integers, not {labels.dtype}")
    ignore_index = as_integer(ignore_index, "nll_loss: ignore_index")
    flat = _flatten_arguments("nll_loss", input, labels, weight, ignore_index)
    losses = _pick(-flat.scores, flat.target, ignore_index=ignore_index)
    losses, total = flat.weighted(losses, ignore_index)
    return reduce_loss(losses.reshape(flat.shape), reduction, flat.dtype, "nll_loss", total)
