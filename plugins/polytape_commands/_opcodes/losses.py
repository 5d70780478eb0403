"""Losses, and the predicted class."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import as_indices, check_countable, ranked, shaped
from polytape_commands._table import In, Out, opcode


@opcode(400)
def mse_loss_forward(pred: In, target: In, loss: Out) -> None:
    """loss = the mean of (pred - target)^2"""
    loss.set(F.mse_loss(pred, shaped(target, pred.shape)))


@opcode(401)
def mse_loss_backward(g_loss: In, pred: In, target: In, d_pred: Out) -> None:
    """d_pred += its gradient"""
    d_pred.add(shaped(g_loss, ()) * 2 * (pred - shaped(target, pred.shape)) / pred.size)


def _held(p: Tensor) -> Tensor:
    return p.clip(1e-9, 0.999999)


@opcode(402)
def bce_loss_forward(p: In, target: In, loss: Out) -> None:
    """loss = the mean binary cross-entropy of p, held within [1e-9, 0.999999]"""
    loss.set(F.binary_cross_entropy(_held(p), shaped(target, p.shape)))


@opcode(403)
def bce_loss_backward(g_loss: In, p: In, target: In, dp: Out) -> None:
    """dp += g_loss * (p - target) / (p * (1 - p)) / n, with p held likewise"""
    p, target = _held(p), shaped(target, p.shape)
    dp.add(shaped(g_loss, ()) * (p - target) / (p * (1 - p)) / p.size)


def _classes(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    rows, count = (logits := ranked(logits, 2, fewer=True)).shape
    return logits, as_indices(shaped(targets, (rows,)), count)


@opcode(2006)
def cross_entropy_forward(logits: In, targets: In, loss: Out) -> None:
    """loss [B] = the cross-entropy of each row of logits [B,V] with its class in targets [B]"""
    logits, labels = _classes(logits, targets)
    count = logits.shape[1]
    losses = F.cross_entropy(logits, labels.clip(0, count - 1), reduction="none")
    loss.set(pt.where(labels < count, losses, pt.nan))


@opcode(2007)
def cross_entropy_backward(g: In, logits: In, targets: In, d_logits: Out) -> None:
    """d_logits += its gradient, for g [B]"""
    logits, labels = _classes(logits, targets)
    hot = (pt.arange(logits.shape[1]) == labels[:, None]).astype(pt.float32)
    pull = shaped(g, (len(logits), 1)) * (F.softmax(logits) - hot)
    d_logits.add(pt.where(labels[:, None] < logits.shape[1], pull, 0))


@opcode(2008)
def argmax_forward(x: In, out: Out) -> None:
    """out [B] = the position of the first largest element in each row of x [B,V]"""
    check_countable((x := ranked(x, 2, fewer=True)).shape[1])
    out.set(x.argmax(1).astype(pt.float32))
