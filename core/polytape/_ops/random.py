"""Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

An RNG state is three uint32 words: two for the key, and a counter that advances with each call. The
random bits of an element are the encryption of its row-major index and that counter.
"""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any, TypeVar

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, float32, int32, uint32, uint64
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.op import Decomposition, Elementwise
from polytape._engine.engine import Engine, current_engine, open_engines
from polytape._engine.named import seed_words
from polytape._kernel.scalar import compute
from polytape._ops.arguments import check_shape, check_type
from polytape._ops.indexing.gather import gather
from polytape._ops.ranges import positions
from polytape._tensor import context
from polytape._tensor.tensor import Tensor
from polytape.kernel import Scalar

Word = TypeVar("Word", Scalar, np.ndarray)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_NAMES = ("random.key0", "random.key1", "random.counter")
_initial_state = [*seed_words(secrets.randbits(64)), np.zeros((), np.uint32)]


def reseed(seed: int) -> None:
    """Reset the RNG state of every open engine, and of those that open later."""
    _initial_state[:2] = seed_words(seed)
    for engine in open_engines():
        for tensor, word in zip(engine.context.random_state, _initial_state, strict=False):
            tensor.assign(word)


def engine_rng_state(engine: Engine) -> list[Tensor]:
    """Return the tensors that hold the engine's key and counter."""
    with engine.context.lock:
        if not engine.context.random_state:
            engine.context.random_state = [
                engine.context.new_tensor(*pair)
                for pair in zip(_NAMES, _initial_state, strict=True)
            ]
    return engine.context.random_state


def next_rng_state(like: Tensor | None = None) -> list[Tensor]:
    """Return the current RNG state and advance it, on the engine of `like` or the current one."""
    recorder = context.recording.get()
    engine: Any = recorder.engine if recorder else None if like is None else like.device
    engine = engine if isinstance(engine, Engine) else current_engine()
    *key, counter = engine_rng_state(engine)
    stream = context.random_stream.get()
    if stream:
        # Hash the stream's number, so that its key is not that of a nearby seed.
        key[1] = key[1] ^ np.uint32(stream * 0x9E3779B9 % 2**32)
    with engine.context.lock:  # Two threads must not get the same counter.
        words = [*key, counter.detach()]
        counter += 1
    return words


def threefry(key0: Word, key1: Word, a: Word, b: Word) -> tuple[Word, Word]:
    """Encrypt the block `(a, b)`. It works on kernel scalars and on NumPy arrays alike."""
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    a, b = a + key0, b + key1
    for stage in range(1, 6):
        for bits in _ROTATIONS[(stage - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[stage % 3], b + keys[(stage + 1) % 3] + stage
    return a, b


def uniform_float(key0: Word, key1: Word, counter: Word, position: Word) -> Word:
    """Return 24 random bits as a float32 in [0, 1), which is exact on every device."""
    return (threefry(key0, key1, position, counter)[0] >> 8).astype(float32) * 2.0**-24


def host_positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=uint32).reshape(shape)


def check_rng_state(words: tuple[Spec, ...], shape: Shape) -> None:
    check_shape(shape)
    if list(words) != [Spec((), uint32)] * 3:
        raise DTypeError("the RNG state must be three uint32 scalars")
    if math.prod(shape) > 2**32:
        raise ShapeError(f"one call generates at most 2**32 numbers, and {shape} has more")


def sample_rng_state(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return tuple(np.asarray(rng.integers(2**32), uint32) for _ in range(3))


def _generator(
    name: str,
    expression: Callable[..., Scalar],
    reference: Callable[..., Any],
    result: Callable[..., DType],
    cases: dict[str, dict[str, Any]],
) -> tuple[op.Op, op.Op]:
    """Define two ops: one that samples at given indices, and one that fills a shape using it."""

    def element_rule(*operands: Spec, **attrs: Any) -> Spec:
        if len(operands) != 4 or op.check_kinds("u", *operands) != uint32:
            raise DTypeError("takes four uint32 words")
        return Spec(op.broadcast_shapes(*(x.shape for x in operands)), result(**attrs))

    def rule(*words: Spec, shape: Shape, **attrs: Any) -> Spec:
        check_rng_state(words, shape)
        return Spec(shape, result(**attrs))

    def samples(fills_shape: bool) -> op.Samples:
        def generate(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
            for case, attrs in cases.items():
                if result(**attrs) != dtype:
                    continue
                state = sample_rng_state(rng)
                if fills_shape:
                    yield op.Sample(case, state, attrs | {"shape": (9, 12)}, exact=True)
                else:
                    yield op.Sample(case, (*state, host_positions((301,))), attrs, exact=True)

        return generate

    def fill(*words: Tensor, shape: Shape, **attrs: Any) -> Tensor:
        return element(
            *words, positions.apply(size=math.prod(shape), dtype=uint32).reshape(shape), **attrs
        )

    def fill_reference(*words: np.ndarray, shape: Shape, **attrs: Any) -> Any:
        return reference(*words, host_positions(shape), **attrs)

    element = op.Op(
        f"{name}_at", element_rule, reference, Elementwise(expression), samples(False), "uf"
    )
    return element, op.Op(name, rule, fill_reference, Decomposition(fill), samples(True), "uf")


_uniform_at, uniform = _generator(
    "uniform", uniform_float, uniform_float, lambda: float32, {"plain": {}}
)


def _tail(key0: Any, key1: Any, counter: Any, position: Any) -> Any:
    """Return the float32 bits of a random odd number below 2^24, with a random sign."""
    word = threefry(key0, key1, position, counter)[0]
    odd = (word >> 8 | 1).astype(float32)
    return (odd.bits() if isinstance(odd, Scalar) else odd.view(uint32)) | word << 31


_tail_at, _tails = _generator("normal_tails", _tail, _tail, lambda: uint32, {"plain": {}})


@functools.cache
def _quantile_table() -> np.ndarray:
    """Return a piecewise quadratic fit of the normal distribution's inverse tail probability.

    The argument is `n` for a probability of `n / 2^25`, and the result is in units of 2^-24. Each
    octave of `n` has 32 pieces, and each piece passes through its ends and its midpoint.
    """
    n = np.outer(2.0 ** np.arange(24), np.arange(64, 128) / 64).ravel()
    z = np.array([-NormalDist().inv_cdf(x / 2**25) for x in (*n, 2**24)]) * 2**24
    start, middle, end = z[:-1:2], z[1::2], z[2::2]
    curvature = 2 * (start + end) - 4 * middle
    return np.rint([start, start - end + curvature, curvature]).astype(int32)


def _normal_from_bits(tails: Any, look_up: Callable[[np.ndarray, Any], Any]) -> Any:
    """Evaluate the fit in integer arithmetic, since devices round `log` and `sin` differently."""
    bits = tails.astype(int32)
    piece, coarse, fine = (bits >> 18 & 0x1FFF) - 127 * 32, bits >> 9 & 511, bits & 511
    start, slope, curvature = (look_up(row, piece) for row in _quantile_table())
    slope = slope - (curvature * (coarse * 512 + fine) >> 18)
    size = (start - (slope * coarse >> 9) - (slope * fine >> 18) + 4) >> 3
    return (size * (bits >> 31 | 1)).astype(float32) * 2.0**-21


def _normal_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    if dtype == float32:
        yield op.Sample("plain", sample_rng_state(rng), {"shape": (90, 12)}, exact=True)


@op.composite(
    rule=uniform.rule,
    reference=lambda *words, shape: _normal_from_bits(
        _tails.reference(*words, shape=shape), np.take
    ),
    samples=_normal_samples,
)
def normal(*words: Tensor, shape: Shape) -> Tensor:
    return _normal_from_bits(_tails(*words, shape=shape), functools.partial(gather.apply, axis=0))


def _span_dtype(*, span: int) -> DType:
    check_type(span, int)
    if not 0 < span < 2**63:
        raise DTypeError(f"the span must be from 1 to 2**63 - 1, not {span}")
    return uint32 if span <= 2**32 else uint64


def _high_word(a: Any, n: int, bits: int) -> Any:
    """Return the high word of the double-width product of `a` and `n`."""
    half, mask = bits // 2, (1 << bits // 2) - 1
    middle = (a >> half) * (n & mask) + (((a & mask) * (n & mask)) >> half)
    other = (a & mask) * (n >> half) + (middle & mask)
    return (a >> half) * (n >> half) + (middle >> half) + (other >> half)


def _bounded_integer(key0: Any, key1: Any, counter: Any, position: Any, *, span: int) -> Any:
    """Return an integer below `span` by Lemire's multiply-shift method. The bias is under 2^-32."""
    high, low = threefry(key0, key1, position, counter)
    if span == 2**32:
        return high
    bits = 8 * _span_dtype(span=span).itemsize
    if bits == 64:
        blocks = (high, low), threefry(~key0, key1, position, counter)
        high, low = ((a.astype(uint64) << 32) | b.astype(uint64) for a, b in blocks)
    middle = high * span
    carry = middle + _high_word(low, span, bits) < middle
    return _high_word(high, span, bits) + carry.astype(high.dtype)


_SPANS = {str(span): {"span": span} for span in (1, 10, 3_000_000_019, 2**32, 2**62 + 12345)}
_integers_at, integers = _generator(
    "integers", _bounded_integer, _bounded_integer, _span_dtype, _SPANS
)


def _infer_rescale(x: Spec, *, offset: float, scale: float) -> Spec:
    check_type(offset, float)
    check_type(scale, float)
    if x.dtype != float32:
        raise DTypeError(f"takes float32, not {x.dtype}")
    return x


def _rescale_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    if dtype == float32:
        attrs = {"offset": 2.3, "scale": 0.3}
        yield op.Sample("plain", (op.random_array(rng, (301,), dtype),), attrs, exact=True)


@op.elementwise(
    reference=lambda x, *, offset, scale: (x.astype(float32) + offset) * scale,
    rule=_infer_rescale,
    samples=_rescale_samples,
)
def rescale(x: Scalar, *, offset: float, scale: float) -> Scalar:
    """Add and then multiply. Unlike `a * b + c`, this cannot become an FMA on only some devices."""
    return compute("keep", "f", x + offset) * scale
