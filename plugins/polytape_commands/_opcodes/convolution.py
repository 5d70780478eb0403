"""Convolutions of one image, which do not flip the kernel."""

from typing import NamedTuple

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import at_least, flat, pulled_back, ranked, shaped
from polytape_commands._table import In, Out, Size, opcode


def _plane(x: Tensor, k: Tensor) -> Tensor:
    return F.conv2d(ranked(x, 2)[None], ranked(k, 2)[None, None])[0]


@opcode(800)
def conv2d_forward(x: In, k: In, y: Out) -> None:
    """y = k [kH,kW] slid over x [H,W], by single steps and with no padding"""
    y.set(_plane(x, k))


@opcode(801)
def conv2d_backward_input(g: In, k: In, dx: Out) -> None:
    """dx += its gradient for x"""
    dx.add(pulled_back(lambda x: _plane(x, k), dx.old, g))


@opcode(803)
def conv2d_backward_kernel(x: In, g: In, dk: Out) -> None:
    """dk += its gradient for k"""
    dk.add(pulled_back(lambda k: _plane(x, k), dk.old, g))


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
        return shaped(x, (channels, *ranked(x, 3, fewer=True).shape[1:]))

    def convolve(self, x: Tensor, w: Tensor, like: Tensor) -> Tensor:
        """The padding at the far ends is what makes as many windows as `like` has."""
        for name, size in self._asdict().items():
            at_least(0 if name.startswith("pad") else 1, **{name: size})
        x, like = self._image(x, self.c_in), self._image(like, self.c_out)
        w = flat(w, (self.c_out, self.c_in, self.k_h, self.k_w))
        if not like.size:
            raise pt.ShapeError(f"{like.name} of {like.shape} is empty")
        axes = zip(x.shape[1:], like.shape[1:], self[2:4], self[4:6], self[6:], strict=True)
        rows, columns = (_margins(*axis) for axis in axes)
        found = F.conv2d(F.pad(x, (*columns[:2], *rows[:2])), w, stride=self[6:])
        return F.pad(found, (*columns[2:], *rows[2:]))


def _margins(size: int, count: int, window: int, before: int, stride: int) -> tuple[int, ...]:
    """The input's two, and the result's: the windows that see only padding are not computed."""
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
    """y [c_out,oH,oW] = bias + w [c_out,c_in,k_h,k_w], flat, slid over x [c_in,H,W] or [H,W]

    The shape of y decides how many windows there are, and so the padding at the far ends.
    """
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    y.set(geometry.convolve(x, w, y.old) + shaped(bias, (c_out, 1, 1)))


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
    """dx += its gradient for x"""
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    dx.add(pulled_back(lambda x: geometry.convolve(x, w, g), dx.old, g))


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
    """dw and dbias += its gradients for w and bias"""
    geometry = _Geometry(c_in, c_out, k_h, k_w, pad_top, pad_left, stride_h, stride_w)
    dw.add(pulled_back(lambda w: geometry.convolve(x, w, g), dw.old, g))
    dbias.add(g.reshape(c_out, -1).sum(1))


@opcode(808)
def im2col(x: In, cols: Out, k_h: Size, k_w: Size) -> None:
    """cols [C*k_h*k_w,oH*oW] = each window of x [C,H,W] or [H,W] as a column"""
    cols.set(F.unfold(ranked(x, 3, fewer=True), (k_h, k_w)))


@opcode(809)
def col2im(g_cols: In, dx: Out, k_h: Size, k_w: Size) -> None:
    """dx += each column of g_cols, at its window"""
    dx.add(pulled_back(lambda x: F.unfold(x, (k_h, k_w)), ranked(dx.old, 3, fewer=True), g_cols))
