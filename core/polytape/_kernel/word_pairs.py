"""Double-word arithmetic: exact 64-bit integer ops on pairs of uint32 scalars.

Nothing here loops, so a kernel's count of loop iterations stays as it was traced. Every shift of a
word is by less than 32, since languages disagree on larger counts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from polytape._base.dtypes import DType, float32, float64, uint32
from polytape._kernel.builder import current
from polytape._kernel.control import Variable, when
from polytape._kernel.folding import known
from polytape._kernel.functions import floor
from polytape._kernel.scalar import Scalar, compute, constant, where

_SIGN = 1 << 31
_HALF = 0xFFFF


class Pair(NamedTuple):
    """The two words of an int64 or a uint64, in the order that they have in memory."""

    low: Scalar
    high: Scalar


def of_number(value: int) -> Pair:
    return Pair(constant(value % 2**32, uint32), constant((value >> 32) % 2**32, uint32))


def wordwise(function: Callable[..., Scalar], *operands: Pair) -> Pair:
    return Pair(*map(function, *operands))


def select(condition: Scalar, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.low, b.low), where(condition, a.high, b.high))


def add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + (low < a.low).astype(uint32))


def subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - (a.low < b.low).astype(uint32))


def multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.low * b.low, _multiply_high(a.low, b.low) + a.low * b.high + a.high * b.low)


def _multiply_high(a: Scalar, b: Scalar) -> Scalar:
    """Return the high word of the product of two words, from their 16-bit halves."""
    a0, a1, b0, b1 = a & _HALF, a >> 16, b & _HALF, b >> 16
    first = a1 * b0 + ((a0 * b0) >> 16)
    second = a0 * b1 + (first & _HALF)
    return a1 * b1 + (first >> 16) + (second >> 16)


def equal(a: Pair, b: Pair) -> Scalar:
    return (a.low == b.low) & (a.high == b.high)


def less(a: Pair, b: Pair, *, signed: bool = False) -> Scalar:
    bias = _SIGN if signed else 0
    return ((a.high ^ bias) < (b.high ^ bias)) | ((a.high == b.high) & (a.low < b.low))


def shift_left(a: Pair, count: Scalar) -> Pair:
    """Shift by the count modulo 64."""
    bits = count & 31
    low, high = a.low << bits, (a.high << bits) | _shifted_out(a.low, bits)
    return select((count & 32) == 0, Pair(low, high), Pair(constant(0, uint32), low))


def shift_right(a: Pair, count: Scalar, *, signed: bool = False) -> Pair:
    """Shift by the count modulo 64."""
    bits, fill = count & 31, _sign_mask(a.high) if signed else constant(0, uint32)
    low = (a.low >> bits) | ((a.high << 1) << (31 - bits))
    high = ((a.high ^ fill) >> bits) ^ fill
    return select((count & 32) == 0, Pair(low, high), Pair(high, fill))


def _shifted_out(word: Scalar, bits: Scalar) -> Scalar:
    """Return the bits that `word << bits` loses. Two shifts keep a count of 0 from becoming 32."""
    return (word >> 1) >> (31 - bits)


def _sign_mask(word: Scalar) -> Scalar:
    return 0 - (word >> 31)


def _negated_if(condition: Scalar, a: Pair) -> Pair:
    return select(condition, subtract(of_number(0), a), a)


def _leading_zeros(word: Scalar) -> Scalar:
    """Count a nonzero word's leading zeros, by the exponent of the word as a float."""
    value = known(word.term)
    if value is not None:
        return constant(32 - (value | 1).bit_length(), uint32)
    # With the bit below the leading one cleared, no rounding mode can carry into the exponent.
    return (158 - ((word & ~(word >> 1)).astype(float32).bits() >> 23)) & 31


def divide(a: Pair, b: Pair) -> Pair:
    """Return the unsigned quotient. The divisor is not 0."""
    power = _exponent_of_two(b)
    if power is not None:
        return shift_right(a, constant(power, uint32))
    return current().remember(("quotient", *(x.term for x in (*a, *b))), lambda: _quotient(a, b))


def modulo(a: Pair, b: Pair) -> Pair:
    """Return the unsigned remainder. The divisor is not 0."""
    power = _exponent_of_two(b)
    if power is not None:
        return wordwise(Scalar.__and__, a, of_number(2**power - 1))
    return subtract(a, multiply(divide(a, b), b))


def _exponent_of_two(a: Pair) -> int | None:
    """Return the exponent if the pair is a constant power of two."""
    low, high = known(a.low.term), known(a.high.term)
    if low is None or high is None:
        return None
    value = high << 32 | low
    return value.bit_length() - 1 if value.bit_count() == 1 else None


def _quotient(a: Pair, b: Pair) -> Pair:
    """Divide the low words, and branch to long division only if an operand has a high word."""
    is_long = (a.high | b.high) != 0
    short = Pair(_divide_words(a.low, where(is_long, 1, b.low)), constant(0, uint32))
    if known(is_long.term) == 0:
        return short
    low, high = map(Variable, short)
    with when(is_long):
        long = _long_division(a, b)
        low.set(long.low)
        high.set(long.high)
    return Pair(low.get(), high.get())


def _divide_words(a: Scalar, b: Scalar) -> Scalar:
    return compute("divide", "u", a, b)


def _long_division(a: Pair, b: Pair) -> Pair:
    """Divide by the divisor's leading 32 bits, which is exact if it has no more than those."""
    is_word = b.high == 0
    shift = _leading_zeros(where(is_word, b.low, b.high))
    normalized = shift_left(b, shift)

    word = where(is_word, b.low, 1)
    high = _divide_words(a.high, word)
    rest = shift_left(Pair(a.low, a.high - high * word), shift)
    # Halving the dividend keeps its high word below the normalized divisor.
    dividend = select(is_word, rest, shift_right(a, constant(1, uint32)))
    low = _divide_normalized(dividend, where(is_word, normalized.low, normalized.high))

    # For a longer divisor the estimate is right or one too large, so one less cannot overflow.
    estimate = low >> (31 - shift)
    lower = Pair(estimate - (estimate != 0).astype(uint32), constant(0, uint32))
    is_right = less(subtract(a, multiply(lower, b)), b)
    corrected = Pair(where(is_right, lower.low, lower.low + 1), lower.high)
    return select(is_word, Pair(low, high), corrected)


def _divide_normalized(a: Pair, divisor: Scalar) -> Scalar:
    """Knuth's algorithm D in base 2¹⁶. The divisor has its top bit set, and exceeds `a.high`."""
    remainder, quotient, leading = a.high, constant(0, uint32), divisor >> 16
    for next_digit in (a.low >> 16, a.low & _HALF):
        digit = _divide_words(remainder, leading)  # It is at most 2 too large.
        needed = digit * (divisor & _HALF)
        available = ((remainder - digit * leading) << 16) | next_digit
        excess = 1 + (needed - available > divisor).astype(uint32)
        digit = where(needed > available, digit - excess, digit)
        remainder = ((remainder << 16) | next_digit) - digit * divisor
        quotient = (quotient << 16) | digit
    return quotient


def from_scalar(x: Scalar) -> Pair:
    """Extend a 32-bit integer, or truncate a float that is in the range of int64 or uint64."""
    if x.dtype == float64:
        high = floor(abs(x) * 2.0**-32)
        low = abs(x) - high * 2.0**32
        return _negated_if(x < 0, Pair(low.astype(uint32), high.astype(uint32)))
    if x.dtype == float32:
        bits = x.bits()
        exponent = (bits >> 23) & 0xFF
        aligned = Pair(constant(0, uint32), (bits << 8) | _SIGN)  # The significand times 2⁶³.
        magnitude = select(exponent < 127, of_number(0), shift_right(aligned, 190 - exponent))
        return _negated_if(bits >= _SIGN, magnitude)
    low = x.astype(uint32)
    return Pair(low, constant(0, uint32) if x.dtype == uint32 else _sign_mask(low))


def to_scalar(a: Pair, dtype: DType, *, signed: bool) -> Scalar:
    """Wrap to a 32-bit integer, or round to the nearest float, with ties to even."""
    if dtype.kind != "f":
        return a.low.astype(dtype)
    sign = a.high & (_SIGN if signed else 0)
    magnitude = _negated_if(sign != 0, a)
    if dtype == float32:
        return (_float32_bits(magnitude) | sign).as_float()
    # Both terms are exact, so the sum rounds once, whether or not it is contracted.
    rounded = magnitude.high.astype(float64) * 2.0**32 + magnitude.low.astype(float64)
    # A cast's users do not guard its result, and fast math would reassociate them with this sum.
    return compute("keep", "f", where(sign != 0, -rounded, rounded))


def _float32_bits(a: Pair) -> Scalar:
    """Round with integer ops, which a compiler with fast math has to leave exact."""
    is_word = a.high == 0
    first, second = where(is_word, a.low, a.high), where(is_word, 0, a.low)
    shift = _leading_zeros(first)
    leading = (first << shift) | _shifted_out(second, shift)
    significand = leading >> 8
    dropped = (leading & 0xFF) | ((second << shift) != 0).astype(uint32)
    round_up = (dropped + (significand & 1) > 0x80).astype(uint32)
    # The significand's leading bit adds the last 1 to the exponent, and a carry adds another.
    exponent = where(is_word, constant(157, uint32), 189) - shift
    return where(first == 0, 0, (exponent << 23) + significand + round_up)
