"""Token embeddings and rotary position embeddings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, float32, int32, uint32
from polytape._base.errors import ArgumentError, IndexingError, ShapeError
from polytape._ops.arguments import as_float, as_integer, check_type
from polytape._ops.checks import check_range
from polytape._ops.elementwise.casts import in_float32, laid_out
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import cos, sin
from polytape._ops.indexing.gather import as_indices, take_
from polytape._ops.linalg.quantized import Quantized, Weight, dequantize, weight_attrs
from polytape._ops.ranges import iota
from polytape._ops.shape.manipulation import flip
from polytape._tensor.dispatch import as_operand, as_tensors
from polytape._tensor.narrowing import checked_cast
from polytape._tensor.tensor import ArrayLike, Tensor

Base = float | tuple[float, ...]  # The base of RoPE's frequencies, or the frequencies themselves.


def embedding(input: ArrayLike, weight: Weight, padding_idx: int | None = None) -> Tensor:
    """Look up a row of `weight` for each token.

    Args:
        input: Integer tokens of any shape.
        weight: A matrix, or a quantized weight, with one row for each token of the vocabulary.
        padding_idx: A row that receives no gradient.

    Raises:
        IndexingError: A token is negative or too large. For tokens in a tensor, the engine's next
            read raises it.

    Example:
        >>> nn.functional.embedding([1, 0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """
    given = as_operand(input)
    table = weight if isinstance(weight, Quantized) else as_tensors(weight, given)[0]
    if len(table.shape) != 2:
        raise ShapeError(f"embedding: the weight must be a matrix, but its shape is {table.shape}")
    count = table.shape[0]
    if isinstance(given, Tensor):
        tokens = as_indices(given, count, "embedding", "fill")
        message = f"embedding: a token is negative, or not below the table's {count} rows"
        check_range(given, low=0, high=count - 1, error=IndexingError, message=message)
    else:
        tokens = as_indices(given, count, "embedding")
        if (tokens < 0).any():
            raise IndexingError(f"embedding: the token {tokens.min()} is negative")
    if isinstance(table, Quantized):
        parts = (take_.apply(part, tokens, axis=0) for part in table.parts())
        rows = dequantize.apply(*parts, **weight_attrs(table), dtype=table.dtype)
    else:
        rows = take_.apply(table, tokens, axis=0)
    if padding_idx is None:
        return rows
    padding = int(as_indices(as_integer(padding_idx, "embedding: padding_idx"), count, "embedding"))
    return where((tokens.astype(int32) == padding % count)[..., None], rows.detach(), rows)


def _infer_rope(x: Spec, positions: Spec, *, base: Base, interleaved: bool) -> Spec:
    check_type(base, float, tuple)
    check_type(interleaved, bool)
    op.check_kinds("ui", positions)
    # The frequencies reach nearly 1 / base, which must be finite.
    if not x.shape or x.shape[-1] % 2 or not (isinstance(base, tuple) or base > 1e-300):
        raise ShapeError(f"needs an even last axis and a positive base, not {x.shape} and {base}")
    if isinstance(base, tuple):
        finite = all(type(number) is float and math.isfinite(number) for number in base)
        if not finite or 2 * len(base) != x.shape[-1]:
            raise ShapeError(f"{x.shape} needs {x.shape[-1] // 2} finite frequencies, not {base}")
    if op.broadcast_shapes(x.shape[:-1], positions.shape) != x.shape[:-1]:
        raise ShapeError(f"the positions {positions.shape} do not broadcast to {x.shape[:-1]}")
    return Spec(x.shape, op.check_kinds("f", x))


def _frequencies(depth: int, base: Base) -> np.ndarray:
    if isinstance(base, tuple):
        return np.array(base)
    return base ** (-np.arange(0, depth, 2) / max(depth, 1))


def _rope_reference(
    x: np.ndarray, positions: np.ndarray, *, base: Base, interleaved: bool
) -> np.ndarray:
    half, rotated = x.shape[-1] // 2, np.empty(x.shape)
    first, second = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    pairs = x[..., first].astype(np.float64) + 1j * x[..., second].astype(np.float64)
    pairs = pairs * np.exp(1j * (positions[..., None] * _frequencies(x.shape[-1], base)))
    rotated[..., first], rotated[..., second] = pairs.real, pairs.imag
    return rotated


def _rope_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, positions in (
        ("halves", np.arange(5) - 2),
        ("interleaved", rng.integers(10**5, size=(2, 1, 5))),
    ):
        x = op.random_array(rng, (2, 3, 5, 12), dtype)
        attrs = {"base": 1e4, "interleaved": name != "halves"}
        yield op.Sample(name, (x, positions.astype(int32)), attrs, terms=2, smooth=True)
    given = {"base": (7.0, 1.0, -0.5, 1e-3, 1e-7, 0.0), "interleaved": False}
    yield op.Sample("frequencies", (x, positions.astype(int32)), given, terms=2)


def _angles(positions: Tensor, frequencies: np.ndarray, dtype: DType) -> Tensor:
    if dtype != float32:
        return positions.astype(dtype) * frequencies
    # A float32 product would be off by 0.004 at position 100,000. So measure angles in units of
    # 2^-32 revolutions: integer overflow then removes the whole revolutions exactly.
    units = frequencies / (2 * math.pi) % 1 * 2**32
    integer_part = (positions.astype(uint32) * units.astype(uint32)).astype(int32).astype(float32)
    return (integer_part + positions.astype(float32) * (units % 1).astype(float32)) * (
        2 * math.pi / 2**32
    )


@op.composite(rule=_infer_rope, reference=_rope_reference, samples=_rope_samples)
@in_float32
def _rope(x: Tensor, positions: Tensor, *, base: Base, interleaved: bool) -> Tensor:
    half, axis = x.shape[-1] // 2, -1 if interleaved else -2
    pairs = x.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half)))
    frequencies = np.expand_dims(_frequencies(x.shape[-1], base), axis)
    angles = _angles(positions[..., None, None], frequencies, x.dtype)
    signs = np.expand_dims(np.array([-1, 1], x.dtype), -3 - axis)
    # All heads and layers share these, so they are stored instead of recomputed in each kernel.
    cosines, sines = laid_out(cos(angles)), laid_out(sin(angles))
    return (pairs * cosines + flip(pairs, axis=axis) * signs * sines).reshape(x.shape)


@_rope.function
def rope(
    input: ArrayLike,
    positions: ArrayLike = 0,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    frequencies: Sequence[float] | np.ndarray | None = None,
) -> Tensor:
    """Apply rotary position embeddings (RoPE), which PyTorch does not provide.

    Each pair of features is rotated by an angle proportional to its position. The angles stay
    accurate in float32 at any position.

    Args:
        input: A tensor of shape `(..., L, D)`, where `D` is even.
        positions: The first of `L` consecutive positions, or integers that broadcast to `(..., L)`.
        base: Pair `i` has the frequency `base ** (-2 * i / D)`.
        interleaved: Pair adjacent features. By default, feature `i` is paired with `i + D / 2`, as
            in Llama.
        frequencies: The radians per position of each pair, which replace the powers of `base`.

    Example:
        >>> nn.functional.rope(pt.ones((8, 5, 64)), positions=100).shape
        (8, 5, 64)
    """
    x, indices = as_tensors(input, positions)
    if x.ndim < 2:
        raise ShapeError(f"rope: the input must be (..., L, D), but its shape is {x.shape}")
    if indices.dtype.kind not in "ui":
        raise ArgumentError(f"rope: positions must be integers, not {indices.dtype}")
    if not indices.ndim:
        indices = iota(x.shape[-2:-1], 0, x) + checked_cast(indices, int32)
    base_or_frequencies: Base = as_float(base, "rope: base")
    if frequencies is not None:
        base_or_frequencies = tuple(as_float(number, "rope: a frequency") for number in frequencies)
    return _rope.apply(x, indices, base=base_or_frequencies, interleaved=bool(interleaved))
