"""2D convolutions of a single image. As usual in deep learning, the kernel is not flipped."""

from typing import NamedTuple

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import check_at_least, flat, linear_vjp, with_rank, with_shape
from polytape_commands._registry import In, Out, Size, opcode


def _conv_single_channel(x: Tensor, k: Tensor) -> Tensor:
    return F.conv2d(with_rank(x, 2)[None], with_rank(k, 2)[None, None])[0]


@opcode(800)
def conv2d_forward(x: In, k: In, y: Out) -> None:
    """y = the convolution of x [H,W] with k [kH,kW], with stride 1 and no padding"""
    y.set(_conv_single_channel(x, k))


@opcode(801)
def conv2d_backward_input(g: In, k: In, dx: Out) -> None:
    """dx += the gradient of CONV2D_FORWARD with respect to x"""
    dx.add(linear_vjp(lambda x: _conv_single_channel(x, k), dx.old, g))


@opcode(803)
def conv2d_backward_kernel(x: In, g: In, dk: Out) -> None:
    """dk += the gradient of CONV2D_FORWARD with respect to k"""
    dk.add(linear_vjp(lambda k: _conv_single_channel(x, k), dk.old, g))


class _Geometry(NamedTuple):
    c_in: int
    c_out: int
    k_h: int
    k_w: int
    pad_top: int
    pad_left: int
    stride_h: int
    stride_w: int

    def _image(self, x: Tensor, channels: int) -> Tensor:
        return with_shape(x, (channels, *with_rank(x, 3, fewer=True).shape[1:]))

    def convolve(self, x: Tensor, w: Tensor, like: Tensor) -> Tensor:
        """Convolve, with the bottom and right padding that gives the output shape of `like`."""
        for name, size in self._asdict().items():
            check_at_least(0 if name.startswith("pad") else 1, **{name: size})
        x, like = self._image(x, self.c_in), self._image(like, self.c_out)
        w = flat(w, (self.c_out, self.c_in, self.k_h, self.k_w))
        if not like.size:
            raise pt.ShapeError(f"{like.name} of {like.shape} is empty")
        axes = zip(x.shape[1:], like.shape[1:], self[2:4], self[4:6], self[6:], strict=True)
        rows, columns = (_padding(*axis) for axis in axes)
        found = F.conv2d(F.pad(x, (*columns[:2], *rows[:2])), w, stride=self[6:])
        return F.pad(found, (*columns[2:], *rows[2:]))


def _padding(size: int, count: int, window: int, before: int, stride: int) -> tuple[int, ...]:
    """Return the padding (before, after) of the input and then of the output, for one axis.

    Windows that cover only padding are not computed: the output is padded with zeros instead.
    """
    first = max((before - window) // stride + 1, 0)
    last = min((before + size - 1) // stride, count - 1)
    if first > last:
        return window, -size, 0, count - 1
    return before - first * stride, last * stride + window - before - size, first, count - 1 - last


@opcode(804)
def conv2d_multi_forward(
    x: In,
    w: In,
    bias: In,
    y: Out,
    c_in: Size,
    c_out: Size,
    k_h: Size,
    k_w: Size,
    pad_top: Size,
    pad_left: Size,
    stride_h: Size,
    stride_w: Size,
) -> None:
    """y [c_out,oH,oW] = bias + the convolution of x [c_in,H,W] or [H,W] with w

    w is [c_out,c_in,k_h,k_w], flat. The shape of y determines the bottom and right padding.
    """
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    y.set(geometry.convolve(x, w, y.old) + with_shape(bias, (c_out, 1, 1)))


@opcode(805)
def conv2d_multi_backward_input(
    g: In,
    w: In,
    dx: Out,
    c_in: Size,
    c_out: Size,
    k_h: Size,
    k_w: Size,
    pad_top: Size,
    pad_left: Size,
    stride_h: Size,
    stride_w: Size,
) -> None:
    """dx += the gradient of CONV2D_MULTI_FORWARD with respect to x"""
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    dx.add(linear_vjp(lambda x: geometry.convolve(x, w, g), dx.old, g))


@opcode(807)
def conv2d_multi_backward_weight(
    x: In,
    g: In,
    dw: Out,
    dbias: Out,
    c_in: Size,
    c_out: Size,
    k_h: Size,
    k_w: Size,
    pad_top: Size,
    pad_left: Size,
    stride_h: Size,
    stride_w: Size,
) -> None:
    """dw, dbias += the gradients of CONV2D_MULTI_FORWARD with respect to w and bias"""
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    dw.add(linear_vjp(lambda w: geometry.convolve(x, w, g), dw.old, g))
    dbias.add(g.reshape(c_out, -1).sum(1))


@opcode(808)
def im2col(x: In, cols: Out, k_h: Size, k_w: Size) -> None:
    """cols [C*k_h*k_w,oH*oW] = the windows of x [C,H,W] or [H,W], one in each column"""
    cols.set(F.unfold(with_rank(x, 3, fewer=True), (k_h, k_w)))


@opcode(809)
def col2im(g_cols: In, dx: Out, k_h: Size, k_w: Size) -> None:
    """dx += each column of g_cols, added at the position of its window"""
    dx.add(linear_vjp(lambda x: F.unfold(x, (k_h, k_w)), with_rank(dx.old, 3, fewer=True), g_cols))
