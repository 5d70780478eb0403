"""Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

A draw is named by three words: the key's two, and a counter. An element's own block of bits is
the encryption of its position and that counter.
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
from polytape._engine.engine import Engine, current_engine
from polytape._engine.lifetime import open_engines
from polytape._engine.named import seed_words
from polytape._kernel.scalar import compute
from polytape._ops.arguments import check_shape, check_type
from polytape._ops.gather import gather
from polytape._ops.ranges import positions
from polytape._tensor import context
from polytape._tensor.tensor import Tensor
from polytape.kernel import Scalar

Word = TypeVar("Word", Scalar, np.ndarray)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_NAMES = ("random.key0", "random.key1", "random.counter")
_start = [*seed_words(secrets.randbits(64)), np.zeros((), np.uint32)]


def restart(seed: int) -> None:
    _start[:2] = seed_words(seed)
    for engine in open_engines():
        for tensor, word in zip(engine._random, _start, strict=False):
            tensor.assign(word)


def state_of(engine: Engine) -> list[Tensor]:
    """The key's two words and the counter of the engine's next draw."""
    with engine._lock:
        if not engine._random:
            engine._random = [engine._tensor(*pair) for pair in zip(_NAMES, _start, strict=True)]
    return engine._random


def next_draw(beside: Tensor | None = None) -> list[Tensor]:
    """The words of a fresh draw, on a tensor's engine or else the current one."""
    recorder = context.recording.get()
    engine: Any = recorder.engine if recorder else None if beside is None else beside.device
    engine = engine if isinstance(engine, Engine) else current_engine()
    *key, counter = state_of(engine)
    if stream := context.random_stream.get():
        # Scattered by an odd factor, so that no stream has the key of a nearby seed.
        key[1] = key[1] ^ np.uint32(stream * 0x9E3779B9 % 2**32)
    with engine._lock:  # Else two threads could get the same draw.
        words = [*key, counter.detach()]
        counter += 1
    return words


def threefry(key0: Word, key1: Word, a: Word, b: Word) -> tuple[Word, Word]:
    """The block (a, b), encrypted."""
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    a, b = a + key0, b + key1
    for stage in range(1, 6):
        for bits in _ROTATIONS[(stage - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[stage % 3], b + keys[(stage + 1) % 3] + stage
    return a, b


def fraction(key0: Word, key1: Word, counter: Word, position: Word) -> Word:
    """24 random bits as a float32 in [0, 1), which is exact on every device."""
    return (threefry(key0, key1, position, counter)[0] >> 8).astype(float32) * 2.0**-24


def host_positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=uint32).reshape(shape)


def check_draw(words: tuple[Spec, ...], shape: Shape) -> None:
    check_shape(shape)
    if list(words) != [Spec((), uint32)] * 3:
        raise DTypeError("takes three uint32 scalars")
    if math.prod(shape) > 2**32:
        raise ShapeError(f"one draw has at most 2**32 numbers, and {shape} is more")


def sample_draw(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return tuple(np.asarray(rng.integers(2**32), uint32) for _ in range(3))


def _generator(
    name: str,
    expression: Callable[..., Scalar],
    reference: Callable[..., Any],
    result: Callable[..., DType],
    cases: dict[str, dict[str, Any]],
) -> tuple[op.Op, op.Op]:
    """An elementwise op of a draw and positions, and the op that fills a shape with it."""

    def element_rule(*operands: Spec, **attrs: Any) -> Spec:
        if len(operands) != 4 or op.check_kinds("u", *operands) != uint32:
            raise DTypeError("takes four uint32 words")
        return Spec(op.broadcast_shapes(*(x.shape for x in operands)), result(**attrs))

    def rule(*words: Spec, shape: Shape, **attrs: Any) -> Spec:
        check_draw(words, shape)
        return Spec(shape, result(**attrs))

    def samples(whole: bool) -> op.Samples:
        def of(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
            for case, attrs in cases.items():
                if result(**attrs) == dtype:
                    operands = sample_draw(rng) + (() if whole else (host_positions((301,)),))
                    yield op.Sample(
                        case, operands, attrs | ({"shape": (9, 12)} if whole else {}), exact=True
                    )

        return of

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


_uniform_at, uniform = _generator("uniform", fraction, fraction, lambda: float32, {"plain": {}})


def _tail(key0: Any, key1: Any, counter: Any, position: Any) -> Any:
    """The float32 bits of an odd number below 2^24, with a random sign."""
    word = threefry(key0, key1, position, counter)[0]
    odd = (word >> 8 | 1).astype(float32)
    return (odd.bits() if isinstance(odd, Scalar) else odd.view(uint32)) | word << 31


_tail_at, _tails = _generator("normal_tails", _tail, _tail, lambda: uint32, {"plain": {}})


@functools.cache
def _parabolas() -> np.ndarray:
    """Fits of the normal deviate beyond which 2^-25 n of the draws lie, in units of 2^-24.

    There is one for each 32nd of each octave of n, through its ends and its middle.
    """
    n = np.outer(2.0 ** np.arange(24), np.arange(64, 128) / 64).ravel()
    z = np.array([-NormalDist().inv_cdf(x / 2**25) for x in (*n, 2**24)]) * 2**24
    start, middle, end = z[:-1:2], z[1::2], z[2::2]
    bend = 2 * (start + end) - 4 * middle
    return np.rint([start, start - end + bend, bend]).astype(int32)


def _deviates(tails: Any, look_up: Callable[[np.ndarray, Any], Any]) -> Any:
    """All in integers, since devices round logarithms and sines each in their own way."""
    bits = tails.astype(int32)
    piece, coarse, fine = (bits >> 18 & 0x1FFF) - 127 * 32, bits >> 9 & 511, bits & 511
    start, slope, bend = (look_up(row, piece) for row in _parabolas())
    slope = slope - (bend * (coarse * 512 + fine) >> 18)
    size = (start - (slope * coarse >> 9) - (slope * fine >> 18) + 4) >> 3
    return (size * (bits >> 31 | 1)).astype(float32) * 2.0**-21


@op.composite(
    rule=uniform.rule,
    reference=lambda *words, shape: _deviates(_tails.reference(*words, shape=shape), np.take),
    samples=lambda rng, dtype: (
        [op.Sample("plain", sample_draw(rng), {"shape": (90, 12)}, exact=True)] * (dtype == float32)
    ),
)
def normal(*words: Tensor, shape: Shape) -> Tensor:
    return _deviates(_tails(*words, shape=shape), functools.partial(gather.apply, axis=0))


def _span_dtype(*, span: int) -> DType:
    check_type(span, int)
    if not 0 < span < 2**63:
        raise DTypeError(f"the span must be from 1 to 2**63 - 1, and is {span}")
    return uint32 if span <= 2**32 else uint64


def _high_word(a: Any, n: int, bits: int) -> Any:
    """The upper half of a product that is twice as wide as the words."""
    half, mask = bits // 2, (1 << bits // 2) - 1
    middle = (a >> half) * (n & mask) + (((a & mask) * (n & mask)) >> half)
    other = (a & mask) * (n >> half) + (middle & mask)
    return (a >> half) * (n >> half) + (middle >> half) + (other >> half)


def _below(key0: Any, key1: Any, counter: Any, position: Any, *, span: int) -> Any:
    """A fraction of two words times the span, rounded down. Its bias is under 2^-32."""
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
_integers_at, integers = _generator("integers", _below, _below, _span_dtype, _SPANS)


def _rescale_rule(x: Spec, *, offset: float, scale: float) -> Spec:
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
    rule=_rescale_rule,
    samples=_rescale_samples,
)
def rescale(x: Scalar, *, offset: float, scale: float) -> Scalar:
    """A sum and then a product, which every device rounds alike, as it does not `a * b + c`."""
    return compute("keep", "f", x + offset) * scale
