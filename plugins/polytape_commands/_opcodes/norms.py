"""Normalization. A forward opcode saves the figures that its backward one takes."""

import polytape as pt
from polytape import Tensor
from polytape_commands._operands import Target, ranked, shaped
from polytape_commands._table import Flag, Float, In, MaybeIn, MaybeOut, Out, opcode

Axes = tuple[int, ...]


def _across(x: Tensor, axes: Axes) -> list[int]:
    """The shape of a figure that holds along these axes."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def _through(pull: Tensor, normal: Tensor, axes: Axes, *, centred: bool = True) -> Tensor:
    """What is left of a gradient once the statistics have taken their share."""
    left = pull - normal * (pull * normal).mean(axes, keepdims=True)
    return left - pull.mean(axes, keepdims=True) if centred else left


def _batch_norm(
    x: Tensor,
    axes: Axes,
    affine: tuple[Tensor, Tensor],
    running: tuple[Target, Target],
    results: tuple[Target, Target, Target],
    momentum: Tensor,
    eps: Tensor,
    training: bool,
) -> None:
    """With no axes, x is one sample: it moves the running figures, and is normalized by them."""
    shape = _across(x, axes)
    mean, variance = figures = [shaped(figure.old, shape) for figure in running]
    if training:
        mean, variance = _moments(x, axes) if axes else (x, pt.zeros(shape))
        pairs = zip(figures, (mean, variance), strict=True)
        figures = [momentum * old + (1 - momentum) * new for old, new in pairs]
        for target, figure in zip(running, figures, strict=True):
            target.set(figure)
        mean, variance = (mean, variance) if axes else figures
    inverse = 1 / pt.sqrt(variance + eps)
    y = (x - mean) * inverse * shaped(affine[0], shape) + shaped(affine[1], shape)
    for target, value in zip(results, (y, mean, inverse), strict=True):
        target.set(value)


def _batch_norm_back(
    g: Tensor, x: Tensor, axes: Axes, figures: tuple[Tensor, ...], results: tuple[Target, ...]
) -> None:
    gamma, mean, inverse = (shaped(figure, _across(x, axes)) for figure in figures)
    g, normal = shaped(g, x.shape), (x - mean) * inverse
    results[0].add((_through(g, normal, axes) if axes else g) * gamma * inverse)
    results[1].add((g * normal).sum(axes))
    results[2].add(g.sum(axes))


def _samples(x: Tensor) -> tuple[Tensor, Axes]:
    return (x, ()) if x.ndim == 1 else (ranked(x, 2), (0,))


@opcode(820)
def batch_norm_1d_forward(
    x: In,
    gamma: In,
    beta: In,
    run_mean: Out,
    run_var: Out,
    y: Out,
    saved_mean: Out,
    saved_inv_std: Out,
    momentum: Float,
    eps: Float,
    training: Flag,
) -> None:
    """Normalizes each feature of x [N,F], as the 2D form does each channel

    One sample [F] is normalized by the running figures, which training first moves towards x and 0.
    """
    results = y, saved_mean, saved_inv_std
    _batch_norm(*_samples(x), (gamma, beta), (run_mean, run_var), results, momentum, eps, training)


@opcode(821)
def batch_norm_1d_backward(
    g: In, x: In, gamma: In, saved_mean: In, saved_inv_std: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma and dbeta += its gradients: as in training for [N,F], and in evaluation for [F]"""
    _batch_norm_back(g, *_samples(x), (gamma, saved_mean, saved_inv_std), (dx, dgamma, dbeta))


@opcode(822)
def batch_norm_2d_forward(
    x: In,
    gamma: In,
    beta: In,
    run_mean: Out,
    run_var: Out,
    y: Out,
    saved_mean: Out,
    saved_inv_std: Out,
    momentum: Float,
    eps: Float,
    training: Flag,
) -> None:
    """Normalizes each channel of x [C,H,W], and saves the mean and 1 / sqrt(variance + eps) used

    Training uses the channel's own mean and biased variance, and each running figure becomes
    momentum * itself + (1 - momentum) * that. Evaluation uses the running figures.
    """
    results = y, saved_mean, saved_inv_std
    _batch_norm(
        ranked(x, 3), (1, 2), (gamma, beta), (run_mean, run_var), results, momentum, eps, training
    )


@opcode(823)
def batch_norm_2d_backward(
    g: In, x: In, gamma: In, saved_mean: In, saved_inv_std: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma and dbeta += its gradients, as in training"""
    _batch_norm_back(
        g, ranked(x, 3), (1, 2), (gamma, saved_mean, saved_inv_std), (dx, dgamma, dbeta)
    )


@opcode(824)
def layer_norm_forward(
    x: In, gamma: In, beta: In, y: Out, mean: Out, rstd: Out, eps: Float
) -> None:
    """Normalizes each row of x [R,C], and saves its mean and 1 / sqrt(variance + eps)"""
    middle, variance = _moments(x := ranked(x, 2, fewer=True), (1,))
    inverse = 1 / pt.sqrt(variance + eps)
    y.set((x - middle) * inverse * shaped(gamma, x.shape[1:]) + shaped(beta, x.shape[1:]))
    mean.set(middle)
    rstd.set(inverse)


@opcode(825)
def layer_norm_backward(
    g: In, x: In, gamma: In, mean: In, rstd: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma and dbeta += its gradients"""
    x = ranked(x, 2, fewer=True)
    g, inverse = shaped(g, x.shape), shaped(rstd, (len(x), 1))
    normal = (x - shaped(mean, inverse.shape)) * inverse
    dx.add(_through(g * shaped(gamma, x.shape[1:]), normal, (1,)) * inverse)
    dgamma.add((g * normal).sum(0))
    dbeta.add(g.sum(0))


def _weighted(x: Tensor, w: Tensor | None, plus_one: bool) -> Tensor:
    if w is None:
        return x
    return x * (shaped(w, x.shape[1:]) + 1 if plus_one else shaped(w, x.shape[1:]))


@opcode(2000)
def rms_norm_forward(x: In, w: MaybeIn, y: Out, rstd: Out, eps: Float, plus_one: Flag) -> None:
    """rstd = 1 / sqrt(mean(x^2) + eps) of each row; y = x * rstd, times any w or 1 + w"""
    x = ranked(x, 2, fewer=True)
    inverse = 1 / pt.sqrt((x * x).mean(1, keepdims=True) + eps)
    y.set(_weighted(x * inverse, w, plus_one))
    rstd.set(inverse)


@opcode(2001)
def rms_norm_backward(
    g: In, x: In, w: MaybeIn, rstd: In, dx: Out, dw: MaybeOut, plus_one: Flag
) -> None:
    """dx and, if there is one, dw += its gradients"""
    x = ranked(x, 2, fewer=True)
    g, inverse = shaped(g, x.shape), shaped(rstd, (len(x), 1))
    dx.add(_through(_weighted(g, w, plus_one), x * inverse, (1,), centred=False) * inverse)
    if dw is not None:
        dw.add((g * x * inverse).sum(0))
