"""Normalization. Each forward opcode saves the statistics that its backward opcode needs."""

import polytape as pt
from polytape import Tensor
from polytape_commands._operands import Target, with_rank, with_shape
from polytape_commands._registry import Flag, Float, In, MaybeIn, MaybeOut, Out, opcode

Axes = tuple[int, ...]
_SCALE = 2.0**-84


def _reduced_shape(x: Tensor, axes: Axes) -> list[int]:
    """Return the shape of a reduction of `x` over `axes`, with those axes kept."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def _inverse_rms(x: Tensor, axes: Axes, eps: Tensor) -> Tensor:
    """Where the squares overflow float32, take those of the values scaled by a power of two."""
    plain, scaled = ((y * y).mean(axes, keepdims=True) for y in (x, x * _SCALE))
    return pt.where(pt.isinf(plain), _SCALE / pt.sqrt(scaled), 1 / pt.sqrt(plain + eps))


def _standardize_vjp(
    grad: Tensor, normalized: Tensor, axes: Axes, *, centered: bool = True
) -> Tensor:
    """Return the VJP through the mean and variance, without the factor `1 / std`."""
    result = grad - normalized * (grad * normalized).mean(axes, keepdims=True)
    return result - grad.mean(axes, keepdims=True) if centered else result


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
    """With no `axes`, x is one sample: update the running statistics and normalize by them."""
    shape = _reduced_shape(x, axes)
    mean, variance = statistics = [with_shape(statistic.old, shape) for statistic in running]
    if training:
        mean, variance = _moments(x, axes) if axes else (x, pt.zeros(shape))
        pairs = zip(statistics, (mean, variance), strict=True)
        statistics = [momentum * old + (1 - momentum) * new for old, new in pairs]
        for target, statistic in zip(running, statistics, strict=True):
            target.set(statistic)
        mean, variance = (mean, variance) if axes else statistics
    inv_std = (
        _inverse_rms(x - mean, axes, eps) if training and axes else 1 / pt.sqrt(variance + eps)
    )
    y = (x - mean) * inv_std * with_shape(affine[0], shape) + with_shape(affine[1], shape)
    for target, value in zip(results, (y, mean, inv_std), strict=True):
        target.set(value)


def _batch_norm_backward(
    g: Tensor, x: Tensor, axes: Axes, statistics: tuple[Tensor, ...], results: tuple[Target, ...]
) -> None:
    shape = _reduced_shape(x, axes)
    gamma, mean, inv_std = (with_shape(statistic, shape) for statistic in statistics)
    g, normalized = with_shape(g, x.shape), (x - mean) * inv_std
    results[0].add((_standardize_vjp(g, normalized, axes) if axes else g) * gamma * inv_std)
    results[1].add((g * normalized).sum(axes))
    results[2].add(g.sum(axes))


def _with_batch_axes(x: Tensor) -> tuple[Tensor, Axes]:
    return (x, ()) if x.ndim == 1 else (with_rank(x, 2), (0,))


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
    """Normalizes each feature of x [N,F], as BATCH_NORM_2D_FORWARD does each channel

    A single sample [F] is normalized by the running statistics. Training first moves those towards
    a mean of x and a variance of 0.
    """
    results = y, saved_mean, saved_inv_std
    _batch_norm(
        *_with_batch_axes(x), (gamma, beta), (run_mean, run_var), results, momentum, eps, training
    )


@opcode(821)
def batch_norm_1d_backward(
    g: In, x: In, gamma: In, saved_mean: In, saved_inv_std: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma, dbeta += the gradients: in training mode for [N,F], in evaluation mode for [F]"""
    _batch_norm_backward(
        g, *_with_batch_axes(x), (gamma, saved_mean, saved_inv_std), (dx, dgamma, dbeta)
    )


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
    """Normalizes each channel of x [C,H,W], and saves the mean and 1 / sqrt(variance + eps)

    Training uses the channel's own mean and biased variance, and sets each running statistic to
    momentum * old + (1 - momentum) * new. Evaluation uses the running statistics.
    """
    results = y, saved_mean, saved_inv_std
    _batch_norm(
        with_rank(x, 3),
        (1, 2),
        (gamma, beta),
        (run_mean, run_var),
        results,
        momentum,
        eps,
        training,
    )


@opcode(823)
def batch_norm_2d_backward(
    g: In, x: In, gamma: In, saved_mean: In, saved_inv_std: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma, dbeta += the gradients of BATCH_NORM_2D_FORWARD in training mode"""
    _batch_norm_backward(
        g, with_rank(x, 3), (1, 2), (gamma, saved_mean, saved_inv_std), (dx, dgamma, dbeta)
    )


@opcode(824)
def layer_norm_forward(
    x: In, gamma: In, beta: In, y: Out, mean: Out, rstd: Out, eps: Float
) -> None:
    """Normalizes each row of x [R,C], and saves its mean and 1 / sqrt(variance + eps)"""
    x = with_rank(x, 2, fewer=True)
    row_mean = x.mean(1, keepdims=True)
    inv_std = _inverse_rms(x - row_mean, (1,), eps)
    y.set((x - row_mean) * inv_std * with_shape(gamma, x.shape[1:]) + with_shape(beta, x.shape[1:]))
    mean.set(row_mean)
    rstd.set(inv_std)


@opcode(825)
def layer_norm_backward(
    g: In, x: In, gamma: In, mean: In, rstd: In, dx: Out, dgamma: Out, dbeta: Out
) -> None:
    """dx, dgamma, dbeta += the gradients of LAYER_NORM_FORWARD"""
    x = with_rank(x, 2, fewer=True)
    g, inv_std = with_shape(g, x.shape), with_shape(rstd, (len(x), 1))
    normalized = (x - with_shape(mean, inv_std.shape)) * inv_std
    dx.add(_standardize_vjp(g * with_shape(gamma, x.shape[1:]), normalized, (1,)) * inv_std)
    dgamma.add((g * normalized).sum(0))
    dbeta.add(g.sum(0))


def _weighted(x: Tensor, w: Tensor | None, plus_one: bool) -> Tensor:
    if w is None:
        return x
    return x * (with_shape(w, x.shape[1:]) + 1 if plus_one else with_shape(w, x.shape[1:]))


@opcode(2000)
def rms_norm_forward(x: In, w: MaybeIn, y: Out, rstd: Out, eps: Float, plus_one: Flag) -> None:
    """rstd = 1 / sqrt(mean(x^2) + eps) of each row; y = x * rstd

    If w is given, y is also multiplied by w, or by 1 + w with `plus_one`.
    """
    x = with_rank(x, 2, fewer=True)
    inv_std = _inverse_rms(x, (1,), eps)
    y.set(_weighted(x * inv_std, w, plus_one))
    rstd.set(inv_std)


@opcode(2001)
def rms_norm_backward(
    g: In, x: In, w: MaybeIn, rstd: In, dx: Out, dw: MaybeOut, plus_one: Flag
) -> None:
    """dx, dw += the gradients of RMS_NORM_FORWARD"""
    x = with_rank(x, 2, fewer=True)
    g, inv_std = with_shape(g, x.shape), with_shape(rstd, (len(x), 1))
    dx.add(_standardize_vjp(_weighted(g, w, plus_one), x * inv_std, (1,), centered=False) * inv_std)
    if dw is not None:
        dw.add((g * x * inv_std).sum(0))
