"""Channels-last (NHWC) decompositions of a convolution and of its two gradients.

    y = convolution(x, w)    ->    y = channels_first(im2col(channels_last(x)) @ w.T)

M covers the batch and the positions, and K is ordered (taps, channels), so both operands are views
whose contiguous axis is the channels. A depthwise convolution has too little reuse for a GEMM, and
is a sum of products instead. The compiler's layout propagation then cancels the transposes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import Shape, Spec, is_half
from polytape._base.errors import ShapeError
from polytape._base.symbolic.ranges import Range
from polytape._base.symbolic.sizes import is_static
from polytape._ops.arguments import check_type
from polytape._ops.creation import zeros
from polytape._ops.elementwise.casts import laid_out, upcast_half
from polytape._ops.nn.windows import WindowSpec, pixel_windows, windows
from polytape._ops.shape.slicing import pad_constant, slice_axis, slice_ranges, update_slice
from polytape._ops.shape.views import broadcast_to, moveaxis, permute_dims, view_samples
from polytape._templates.candidate import ceil_div
from polytape._tensor.tensor import Tensor
from polytape.kernel import Index

_VECTOR = 8  # The fp16 or bf16 elements in one 16-byte copy.
_MAX_UNFOLDED = 64  # Unfolding a row stores at most so many elements for each pixel of the input.


def _infer_moved(x: Spec, source: int, destination: int) -> Spec:
    if len(x.shape) < 2:
        raise ShapeError(f"needs a batch axis and a channel axis, but the shape is {x.shape}")
    shape = list(x.shape)
    shape.insert(destination % len(x.shape), shape.pop(source))
    return Spec(tuple(shape), x.dtype)


def _infer_last(x: Spec, *, dense: bool) -> Spec:
    check_type(dense, bool)
    return _infer_moved(x, 1, -1)


@op.index_map(
    rule=_infer_last,
    reference=lambda x, *, dense: np.moveaxis(x, 1, -1),
    samples=view_samples(((2, 3, 4, 5), {"dense": True}), ((1, 4, 7), {"dense": False})),
    kinds="f",
)
def channels_last(index: list[Index], operand: Shape, *, dense: bool) -> list[Index]:
    """Move axis 1 to the end. With `dense`, the compiler stores the elements in that order."""
    return [index[0], index[-1], *index[1:-1]]


@op.index_map(
    rule=lambda x: _infer_moved(x, -1, 1),
    reference=lambda x: np.moveaxis(x, -1, 1),
    samples=view_samples(((2, 4, 5, 3), {}), ((1, 7, 4), {})),
    kinds="f",
)
def channels_first(index: list[Index], operand: Shape) -> list[Index]:
    """Move the last axis to position 1. The compiler keeps what follows in the operand's order."""
    return [index[0], *index[2:], index[1]]


@channels_last.gradient
def _channels_last_vjp(grad: Tensor, x: Tensor, *, dense: bool) -> Tensor:
    return channels_first(grad)


@channels_first.gradient
def _channels_first_vjp(grad: Tensor, x: Tensor) -> Tensor:
    return channels_last(grad, dense=False)


def forward(x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    kernel = moveaxis(weight, 1, -1)
    kernel = kernel.reshape(groups, 1, weight.shape[0] // groups, *kernel.shape[1:])
    y = _correlate(x, kernel, WindowSpec(**attrs), reorder=max(weight.shape[2:]) > 1)
    return channels_first(y.reshape(*y.shape[: x.ndim - 1], weight.shape[0]))


def weight_gradient(image: Tensor, features: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    """Contract over the batch and the positions. Both operands are contiguous along M or N."""
    window, rank = WindowSpec(**attrs), image.ndim - 2
    inputs, outputs = image.shape[1] // groups, features.shape[1] // groups
    grad = channels_last(features, dense=True)
    if _is_depthwise(groups, inputs, outputs):
        patches = pixel_windows(channels_last(image, dense=True), window)
        patches = patches.reshape(*patches.shape[:-1], groups, 1, inputs)
        grad = grad.reshape(*grad.shape[:-1], *[1] * rank, groups, outputs, 1)
        total = _sum_of_products(patches, grad, range(rank + 1))
        total = permute_dims(total, (rank, rank + 1, *range(rank), rank + 2))
    else:
        columns, run = _im2col(image, window, groups)
        total = _by_group(grad.reshape(-1, groups, outputs)).mT @ columns
        total = slice_axis(total.reshape(-1, run.stored), 1, slice(run.length))
    return channels_first(total.reshape(groups * outputs, *window.sizes, inputs))


def transposed(x: Tensor, weight: Tensor, *, shape: Shape, groups: int, **attrs: Any) -> Tensor:
    """Use the polyphase decomposition, which multiplies no inserted zeros and needs no col2im.

    The results at one position modulo the stride, a phase, are a convolution of stride 1 with some
    of the taps. Each block of phases that read the same windows is one such convolution.
    """
    window, rank = WindowSpec(**attrs), len(shape)
    batch, channels = x.shape[0], weight.shape[1] * groups
    periods = tuple(
        min(n, size) if is_static(size) else n for n, size in _zip(window.strides, shape)
    )
    counts = tuple(map(ceil_div, shape, periods))
    whole = (batch, *_interleaved(counts, periods), channels)
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    y = zeros((), dtype=x.dtype)
    for block in itertools.product(*map(_phases, periods, *window[:4])):
        reaches = (p.start + count + (p.taps - 1) * p.dilation for p, count in _zip(block, counts))
        block_window = WindowSpec(
            sizes=tuple(p.taps for p in block),
            strides=(1,) * rank,
            dilations=tuple(p.dilation for p in block),
            before=tuple(-p.start for p in block),
            after=tuple(reach - size for reach, size in _zip(reaches, x.shape[2:])),
        )
        part = _correlate(
            x, _phase_kernel(weight, block), block_window, reorder=max(window.sizes) > 1
        )
        part = part.reshape(batch, *counts, *(len(p.phases) for p in block), channels)
        spatial = _interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
        if part.shape[rank + 1 : -1] == (1,) * rank:
            part = part.reshape(batch, *_interleaved(counts, (1,) * rank), channels)
        else:
            part = permute_dims(part, (0, *spatial, 2 * rank + 1))
        phases = (Range(p.phases.start, len(p.phases)) for p in block)
        places = _interleaved(map(Range.whole, counts), phases)
        y = update_slice(y, part, [Range.whole(batch), *places, Range.whole(channels)], whole)
    y = broadcast_to(y, whole).reshape(batch, *map(operator.mul, counts, periods), channels)
    return channels_first(slice_ranges(y, list(map(Range.whole, (batch, *shape, channels)))))


def _zip(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    return zip(first, second, strict=True)


def _interleaved(first: Any, second: Any) -> list[Any]:
    return [item for pair in _zip(first, second) for item in pair]


class _Phases(NamedTuple):
    """Consecutive phases along one axis of a transposed convolution that read the same windows.

    Result `q` of the `r`th phase is the sum, for `j` below `taps`, of
    `input[q + start + j * dilation] * weight[last_tap + r - j * tap_step]`.
    """

    phases: range
    taps: int
    start: int
    dilation: int
    last_tap: int
    tap_step: int


def _phases(period: int, size: int, stride: int, dilation: int, before: int) -> list[_Phases]:
    """Return the blocks of phases along one axis. A phase that no tap reaches is in none."""
    taps_of: dict[int, list[int]] = {}
    for tap in range(size):
        taps_of.setdefault((tap * dilation - before) % stride, []).append(tap)
    step, blocks = stride // math.gcd(stride, dilation), list[_Phases]()
    for phase in sorted(phase for phase in taps_of if phase < period):
        taps = taps_of[phase]
        start = (phase + before - taps[-1] * dilation) // stride
        own = _Phases(
            range(phase, phase + 1), len(taps), start, step * dilation // stride, taps[-1], step
        )
        last = blocks[-1] if blocks else own
        follows = last.phases.stop == phase and last.last_tap + len(last.phases) == own.last_tap
        if follows and (last.taps, last.start) == (own.taps, own.start):
            blocks[-1] = last._replace(phases=range(last.phases.start, phase + 1))
        else:
            blocks.append(own)
    return blocks


def _phase_kernel(weight: Tensor, block: tuple[_Phases, ...]) -> Tensor:
    """Select a block's taps from (groups, inputs, outputs, *sizes), as `_correlate` takes them."""
    rank, (groups, inputs, outputs) = len(block), weight.shape[:3]
    leading = list(map(Range.whole, weight.shape[:3]))
    spans = [
        Range.between(p.last_tap - (p.taps - 1) * p.tap_step, p.last_tap + len(p.phases))
        for p in block
    ]
    widths, steps = tuple(len(p.phases) for p in block), tuple(p.tap_step for p in block)
    taps = windows(
        slice_ranges(weight, leading + spans), WindowSpec.unpadded(widths, steps, (1,) * rank)
    )
    flipped = [Range(p.taps - 1, p.taps, -1) for p in block]
    taps = slice_ranges(taps, [*leading, *map(Range.whole, widths), *flipped])
    taps = permute_dims(taps, (0, *range(3, 3 + rank), 2, *range(3 + rank, 3 + 2 * rank), 1))
    return taps.reshape(groups, math.prod(widths), outputs, *(p.taps for p in block), inputs)


def _is_depthwise(groups: int, inputs: int, outputs: int) -> bool:
    return groups > 1 and min(inputs, outputs) == 1


def _correlate(x: Tensor, kernel: Tensor, window: WindowSpec, *, reorder: bool) -> Tensor:
    """Convolve (N, C, ...) with a kernel of (groups, phases, outputs, *taps, inputs).

    The result is (N, *positions, phases, groups, outputs). Without `reorder`, the kernel is a view
    that a GEMM can read as it is.
    """
    rank, (groups, phases, outputs, *_, inputs) = window.rank, kernel.shape
    # A phase may crop its input, which `counts` refuses.
    padded = tuple(size + sum(ends) for size, ends in _zip(x.shape[2:], window.widths))
    positions = (x.shape[0], *WindowSpec.unpadded(*window[:3]).counts(padded))
    if _is_depthwise(groups, inputs, outputs):
        patches = pixel_windows(channels_last(x, dense=True), window)
        patches = patches.reshape(*patches.shape[:-1], 1, groups, inputs)
        if inputs > 1:
            patches = moveaxis(patches, -1, -3)
        patches = patches.reshape(*positions, *window.sizes, inputs, 1, groups, 1)
        kernel = laid_out(upcast_half(permute_dims(kernel, (*range(3, kernel.ndim), 1, 0, 2))))
        return _sum_of_products(patches, kernel, range(rank + 1, 2 * rank + 2))
    columns, run = _im2col(x, window, groups)
    matrix = pad_constant(kernel.reshape(-1, run.length), [(0, run.stored - run.length)])
    if reorder or run.stored > run.length:
        matrix = laid_out(matrix)
    y = columns @ matrix.reshape(*columns.shape[:-2], phases * outputs, columns.shape[-1]).mT
    if groups == 1:
        return y.reshape(*positions, phases, 1, outputs)
    return moveaxis(y.reshape(groups, *positions, phases, outputs), 0, -2)


def _sum_of_products(a: Tensor, b: Tensor, axes: range) -> Tensor:
    # The casts follow the broadcasts, so that no float32 copy of an operand is ever stored.
    shape = op.broadcast_shapes(a.shape, b.shape)
    products = upcast_half(broadcast_to(a, shape)) * upcast_half(broadcast_to(b, shape))
    return products.sum(axes).astype(a.dtype)


def _by_group(x: Tensor) -> Tensor:
    """Turn (M, groups, K) into a batch of matrices, or into one matrix if there is one group."""
    return x.reshape(x.shape[0], -1) if x.shape[1] == 1 else moveaxis(x, 1, 0)


class _Run(NamedTuple):
    """K consists of runs of `length` elements, each of which is padded with zeros to `stored`."""

    length: int
    stored: int


def _im2col(x: Tensor, window: WindowSpec, groups: int) -> tuple[Tensor, _Run]:
    """Return the (M, K) view of the windows of (N, C, ...), or (groups, M, K).

    If an fp16 or bf16 pixel is not a whole number of vectors, the input is first copied into a form
    in which it is. A pixel of a few channels takes in its neighbours, so that little is padding.
    """
    channels = x.shape[1] // groups
    run, unfolded = _Run(channels, channels), _unfolded_axes(x, window, groups)
    pixels = channels_last(x, dense=unfolded is None and x.shape[1] >= _VECTOR)
    if unfolded is not None:
        window, stored_window = _split(window, window.rank - unfolded)
        length = channels * math.prod(stored_window.sizes)
        run = _Run(length, length + -length % _VECTOR)
        pixels = pixel_windows(pixels, stored_window)
        pixels = pixels.reshape(*pixels.shape[: x.ndim - 1], length)
        pixels = laid_out(pad_constant(pixels, [(0, run.stored - length)]))
    patches, taps = pixel_windows(pixels, window), math.prod(window.sizes)
    if groups > 1:
        patches = moveaxis(patches.reshape(-1, taps, groups, channels), 2, 1)
    return _by_group(patches.reshape(-1, groups, taps * run.stored)), run


def _unfolded_axes(x: Tensor, window: WindowSpec, groups: int) -> int | None:
    """Return along how many of the last axes the copy stores windows, or None for no copy."""
    channels = x.shape[1]
    if groups > 1 or not is_half(x.dtype) or channels % _VECTOR == 0:
        return None
    if channels > _VECTOR:
        return 0
    if channels * window.sizes[-1] > _MAX_UNFOLDED * window.strides[-1]:
        return None
    overlaps = any(size > stride for size, stride in _zip(window.sizes[:-1], window.strides[:-1]))
    return 1 if overlaps else window.rank


def _split(window: WindowSpec, axis: int) -> tuple[WindowSpec, WindowSpec]:
    """Factor the windows into those along the axes before `axis`, and those along the rest."""
    ones = (1,) * window.rank
    fields = list(_zip(window, WindowSpec.unpadded(ones, ones, ones)))
    leading = WindowSpec(*(own[:axis] + neutral[axis:] for own, neutral in fields))
    return leading, WindowSpec(*(neutral[:axis] + own[axis:] for own, neutral in fields))
