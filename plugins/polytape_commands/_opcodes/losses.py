"""Losses and argmax."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import as_indices, check_float32_indices, with_rank, with_shape
from polytape_commands._registry import In, Out, opcode


@opcode(400)
def mse_loss_forward(pred: In, target: In, loss: Out) -> None:
    """loss = the mean of (pred - target)^2"""
    loss.set(F.mse_loss(pred, with_shape(target, pred.shape)))


@opcode(401)
def mse_loss_backward(g_loss: In, pred: In, target: In, d_pred: Out) -> None:
    """d_pred += g_loss * 2 * (pred - target) / n"""
    d_pred.add(with_shape(g_loss, ()) * 2 * (pred - with_shape(target, pred.shape)) / pred.size)


def _clamp_probability(p: Tensor) -> Tensor:
    return p.clip(1e-9, 0.999999)


@opcode(402)
def bce_loss_forward(p: In, target: In, loss: Out) -> None:
    """loss = the mean binary cross-entropy, with p clamped to [1e-9, 0.999999]"""
    loss.set(F.binary_cross_entropy(_clamp_probability(p), with_shape(target, p.shape)))


@opcode(403)
def bce_loss_backward(g_loss: In, p: In, target: In, dp: Out) -> None:
    """dp += g_loss * (p - target) / (p * (1 - p)) / n, with p clamped in the same way"""
    p, target = _clamp_probability(p), with_shape(target, p.shape)
    dp.add(with_shape(g_loss, ()) * (p - target) / (p * (1 - p)) / p.size)


def _logits_and_labels(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = with_rank(logits, 2, fewer=True)
    rows, count = logits.shape
    return logits, as_indices(with_shape(targets, (rows,)), count)


@opcode(2006)
def cross_entropy_forward(logits: In, targets: In, loss: Out) -> None:
    """loss [B] = the cross-entropy of each row of logits [B,V] with its class in targets [B]"""
    logits, labels = _logits_and_labels(logits, targets)
    count = logits.shape[1]
    losses = F.cross_entropy(logits, labels.clip(0, count - 1), reduction="none")
    loss.set(pt.where(labels < count, losses, pt.nan))


@opcode(2007)
def cross_entropy_backward(g: In, logits: In, targets: In, d_logits: Out) -> None:
    """d_logits += g [B] * (softmax(logits) - one_hot(targets))"""
    logits, labels = _logits_and_labels(logits, targets)
    one_hot = (pt.arange(logits.shape[1]) == labels[:, None]).astype(pt.float32)
    gradient = with_shape(g, (len(logits), 1)) * (F.softmax(logits) - one_hot)
    d_logits.add(pt.where(labels[:, None] < logits.shape[1], gradient, 0))


@opcode(2008)
def argmax_forward(x: In, out: Out) -> None:
    """out [B] = the index of the first maximum in each row of x [B,V]"""
    x = with_rank(x, 2, fewer=True)
    check_float32_indices(x.shape[1])
    out.set(x.argmax(1).astype(pt.float32))
