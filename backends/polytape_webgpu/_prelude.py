"""WGSL helper functions that match the accuracy and the special cases of C's math library.

WGSL's built-in functions may do anything with infinities and NaN, and bound only absolute error.

Conditions use `&` and `|`. The short-circuit operators are branches, and a few dozen of those in a
loop can take SwiftShader minutes and tens of gigabytes to compile.
"""

from __future__ import annotations

from collections.abc import Mapping

_INFINITY = "bitcast<f32>(0x7f800000u | opaque)"
_NAN = "bitcast<f32>(0x7fc00000u | opaque)"


def _divide(real: str, quotient: str, keep: str, cut: str, moderate: str) -> str:
    """Correct the quotient by its remainder, since a driver multiplies by a reciprocal.

    Without that, 21 / 7 need not be 3. The operands are split into high and low parts, whose
    products are exact whether or not they are fused. Between 2^-60 and 2^60 (2^-511 and 2^489 in
    f64), none of those products overflows or is flushed to zero.
    """
    return f"""(a: {real}, b: {real}) -> {real} {{
  let q = {quotient};
  let q_low = {keep}(q - {cut}(q));
  let b_low = {keep}(b - {cut}(b));
  let coarse = {keep}({keep}(a - {cut}(q) * {cut}(b)) - {cut}(q) * b_low);
  let rest = {keep}(coarse - q_low * {cut}(b)) - q_low * b_low;
  return select(q, q + {keep}(rest) / b, {moderate}(a) & {moderate}(b));
}}"""


def _fmod(real: str, word: str, suffix: str, digits: int, width: int) -> str:
    """Long division of the significands, by as many bits per step as a word has to spare."""
    unit, size = f"{1 << digits:#x}{suffix}", f"{(1 << width - 1) - 1:#x}{suffix}"
    infinity = f"{(1 << width - 1) - (1 << digits):#x}{suffix}"
    step = f"min(left, {width - digits - 1}u)"
    return f"""(a: {real}, b: {real}) -> {real} {{
  let x = bitcast<{word}>(a) & {size};
  let y = bitcast<{word}>(b) & {size};
  if ((x >= {infinity}) | (y > {infinity}) | (y < {unit})) {{
    return bitcast<{real}>({size} | {word}(opaque));
  }}
  if (x < y) {{ return a; }}
  let divisor = y % {unit} + {unit};
  var rest = modulo_{word}(x % {unit} + {unit}, divisor);
  for (var left = u32(x / {unit} - y / {unit}); left > 0u; left -= {step}) {{
    rest = modulo_{word}(rest << {step}, divisor);
  }}
  let fraction = {real}(rest) * {2.0**-digits!r};
  let exact = bitcast<{real}>(bitcast<{word}>(fraction) | {word}(opaque));
  return exact * bitcast<{real}>((y & {infinity}) | (bitcast<{word}>(a) & ~{size}));
}}"""


def _tanh(size: str, result: str) -> str:
    """The Taylor series up to x^11 below 0.4, where the usual formula suffers cancellation."""
    return f"""(x: f32) -> f32 {{
  let a = {size};
  let z = a * a;
  let tail = -17.0 / 315.0 + z * (62.0 / 2835.0 + z * (-1382.0 / 155925.0));
  let near = a + a * z * (-1.0 / 3.0 + z * (2.0 / 15.0 + z * tail));
  let y = select(1.0 - 2.0 / (exp2(a * 2.885390082) + 1.0), near, a < 0.4);
  let signed_y = bitcast<f32>(bitcast<u32>(y) | (bitcast<u32>(x) & 0x80000000u));
  return {result};
}}"""


# Each function calls only those above it.
_FUNCTIONS = {
    # Without `opaque`, fast math may assume that a computed value is no NaN, whatever its bits.
    "isnan_f32": """(x: f32) -> bool {
  return ((bitcast<u32>(x) | opaque) & 0x7fffffffu) > 0x7f800000u;
}""",
    "isnan_f64": """(x: f64) -> bool {
  return ((bitcast<u64>(x) | u64(opaque)) & 0x7ffffffffffffffflu) > 0x7ff0000000000000lu;
}""",
    # Stops a driver from reassociating arithmetic across a value.
    "keep": """(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) | opaque);
}""",
    # Keeps the high half of the significand.
    "cut": """(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u);
}""",
    "keep64": """(x: f64) -> f64 {
  return bitcast<f64>(bitcast<u64>(x) | u64(opaque));
}""",
    "cut64": """(x: f64) -> f64 {
  return bitcast<f64>(bitcast<u64>(x) & 0xfffffffff8000000lu);
}""",
    # Whether the magnitude is in the range where `_divide` can correct a quotient.
    "moderate": """(x: f32) -> bool {
  return (bitcast<u32>(x) << 1u) - 0x43000000u < 0x78000000u;
}""",
    "moderate64": """(x: f64) -> bool {
  return (bitcast<u64>(x) << 1u) - 0x4000000000000000lu < 0x7d00000000000000lu;
}""",
    "divide_u64": "(a: u64, b: u64) -> u64 { return a / b; }",
    "modulo_u64": "(a: u64, b: u64) -> u64 { return a - divide_u64(a, b) * b; }",
    "modulo_u32": "(a: u32, b: u32) -> u32 { return a % b; }",
    # Under fast math, a quotient is a product with a reciprocal. That is flushed to zero for a huge
    # divisor, and refining it gives NaN where the quotient is 0 or infinite.
    "quotient": """(a: f32, b: f32) -> f32 {
  let x = bitcast<u32>(a) & 0x7fffffffu;
  let y = bitcast<u32>(b) & 0x7fffffffu;
  let scale = keep(select(1.0, 0.25, y > 0x7e000000u));
  let q = keep(keep(a * scale) / keep(b * scale));
  let sign = (bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u;
  let extreme = bitcast<f32>(select(0u, 0x7f800000u, x > y) | sign | opaque);
  return select(q, extreme, isnan_f32(q) & (x != y) & (max(x, y) <= 0x7f800000u));
}""",
    "divide_f32": _divide("f32", "quotient(a, b)", "keep", "cut", "moderate"),
    "divide_f64": _divide("f64", "keep64(a / keep64(b))", "keep64", "cut64", "moderate64"),
    "fmod_f32": _fmod("f32", "u32", "u", 23, 32),
    "fmod_f64": _fmod("f64", "u64", "lu", 52, 64),
    # On llvmpipe, the built-in one rounds 1.5 to 1.
    "rint_f64": """(x: f64) -> f64 {
  let low = floor(x);
  let rest = x - low;
  let odd = floor(low * 0.5) != low * 0.5;
  return select(low, low + 1.0, (rest > 0.5) | ((rest == 0.5) & odd));
}""",
    # The built-in conversions may round either way, and may flush or saturate.
    "to_half": """(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let tiny = u32(round(bitcast<f32>(min(size, 0x38800000u)) * 16777216.0));
  let bits = select(select(normal, tiny, size < 0x38800000u), 0x7e00u, size > 0x7f800000u);
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}""",
    "from_half": """(bits: u32) -> f32 {
  let size = bits & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let tiny = bitcast<u32>(f32(size) * 5.9604644775390625e-8);
  return bitcast<f32>(select(normal, tiny, size < 0x400u) | ((bits & 0x8000u) << 16u));
}""",
    "high_word": """(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}""",
    # sin(|x| + quarters * pi / 2), with Payne-Hanek range reduction. The significand times the 96
    # relevant bits of 2 / pi gives the quadrant and 62 bits of the remainder, however large x is.
    "shifted_sine": f"""(x: f32, quarters: u32) -> f32 {{
  var words = array<u32, 8>(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u,
    0x3c439041u, 0xfe5163abu);
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let m = (size & 0x7fffffu) | 0x800000u;
  let start = max(size >> 23u, 120u) - 120u;
  let at = start / 32u;
  let w = (vec3u(words[at], words[at + 1u], words[at + 2u]) << vec3u(start % 32u))
    | ((vec3u(words[at + 1u], words[at + 2u], words[at + 3u]) >> vec3u(1u))
      >> vec3u(31u - start % 32u));
  let low = m * w.y + high_word(m, w.z);
  let high = m * w.x + high_word(m, w.y) + u32(low < m * w.y);
  let sign = 0u - ((high >> 29u) & 1u);
  let left = f32((high ^ sign) & 0x1fffffffu) + f32(low ^ sign) * 2.3283064365386963e-10;
  let small = size < 0x3f490fdbu;
  let r = select(left * select(1.4629180793e-9, -1.4629180793e-9, sign != 0u), abs(x), small);
  let quadrant = select((high + 0x20000000u) >> 30u, 0u, small) + quarters;
  let z = r * r;
  let sine = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
  let tail = -1.0 / 720.0 + z * (1.0 / 40320.0 - z / 3628800.0);
  let y = select(sine, 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * tail)), (quadrant & 1u) != 0u);
  let signed_y = bitcast<f32>(bitcast<u32>(y) ^ ((quadrant & 2u) << 30u));
  return select(signed_y, {_NAN}, size >= 0x7f800000u);
}}""",
    "sin_f32": """(x: f32) -> f32 {
  return shifted_sine(x, (bitcast<u32>(x) >> 31u) * 2u);
}""",
    "cos_f32": "(x: f32) -> f32 { return shifted_sine(x, 1u); }",
    # The Taylor series, after the ratio has been reduced to below tan(pi / 8).
    "atan2_f32": f"""(y: f32, x: f32) -> f32 {{
  let across = bitcast<u32>(x) & 0x7fffffffu;
  let up = bitcast<u32>(y) & 0x7fffffffu;
  let large = max(across, up);
  let small = min(across, up);
  let scale = select(1.0, 0.25, large > 0x7e000000u);
  var ratio = keep(bitcast<f32>(small) * scale) / keep(bitcast<f32>(large) * scale);
  ratio = select(ratio, 0.0, (small < 0x00800000u) | (large == 0x7f800000u));
  ratio = select(ratio, 1.0, small == 0x7f800000u);
  let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), ratio > 0.4142);
  let z = t * t;
  let tail = 1.0 / 9.0 - z * (1.0 / 11.0 - z * (1.0 / 13.0 - z * (1.0 / 15.0 - z / 17.0)));
  var angle = t - t * z * (1.0 / 3.0 - z * (0.2 - z * (1.0 / 7.0 - z * tail)));
  angle = select(angle, angle + 0.7853981634, ratio > 0.4142);
  angle = select(angle, 1.5707963268 - angle, up > across);
  angle = select(angle, 3.1415926536 - angle, bitcast<i32>(x) < 0);
  let result = bitcast<f32>(bitcast<u32>(angle) | (bitcast<u32>(y) & 0x80000000u));
  return select(result, {_NAN}, large > 0x7f800000u);
}}""",
    "sqrt_f32": f"""(x: f32) -> f32 {{
  let bits = bitcast<u32>(x);
  let root = select(sqrt(x), x, (bits == 0x7f800000u) | ((bits << 1u) == 0u));
  return select(root, {_NAN}, (bits > 0x7f800000u) & (bits != 0x80000000u));
}}""",
    # e^x = 2^n * 2^r, with Cody-Waite reduction so that r keeps its precision. The scale 2^n is
    # applied as two factors, each of which is a normal number.
    "exp_f32": """(x: f32) -> f32 {
  let held = clamp(x, -110.0, 90.0);
  let n = round(held * 1.442695041);
  let coarse = keep(held - n * 0.693359375);
  let power = exp2((coarse + n * 2.12194440e-4) * 1.442695041);
  let half = i32(n) >> 1u;
  let scaled = bitcast<f32>(bitcast<i32>(power) + (half << 23u));
  return select(scaled * bitcast<f32>((i32(n) - half + 127) << 23u), x, isnan_f32(x));
}""",
    # log(1 + f) = 2 atanh(f / (2 + f)), for f from sqrt(1/2) - 1 to sqrt(2) - 1.
    "log_near_one": """(f: f32) -> f32 {
  let s = f / (2.0 + f);
  let z = s * s;
  return s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}""",
    # `per_two` and `per_e` are the logarithms of 2 and e in the requested base.
    "logarithm": f"""(x: f32, per_two: f32, per_e: f32) -> f32 {{
  let bits = bitcast<u32>(x);
  let n = (bitcast<i32>(x) - 0x3f3504f3) >> 23u;
  let fraction = bitcast<f32>(bitcast<i32>(x) - (n << 23u));
  var y = f32(n) * per_two + log_near_one(fraction - 1.0) * per_e;
  y = select(y, x, bits == 0x7f800000u);
  y = select(y, {_NAN}, bits > 0x7f800000u);
  return select(y, bitcast<f32>(0xff800000u | opaque), (bits & 0x7f800000u) == 0u);
}}""",
    "log_f32": "(x: f32) -> f32 { return logarithm(x, 0.6931471806, 1.0); }",
    "log2_f32": "(x: f32) -> f32 { return logarithm(x, 1.0, 1.442695041); }",
    "log10_f32": "(x: f32) -> f32 { return logarithm(x, 0.3010299957, 0.4342944819); }",
    "log1p_f32": """(x: f32) -> f32 {
  return select(log_f32(1.0 + x), log_near_one(x), (x > -0.29) & (x < 0.41) & !isnan_f32(x));
}""",
    "tanh_f32": _tanh("min(abs(x), 20.0)", "select(signed_y, x, isnan_f32(x))"),
    # The Taylor series below 0.5, and formula 7.1.26 of Abramowitz and Stegun above.
    "erf_f32": """(x: f32) -> f32 {
  let a = min(abs(x), 6.0);
  let z = a * a;
  let tail = -1.0 / 42.0 + z * (1.0 / 216.0 + z * (-1.0 / 1320.0));
  let near = 1.128379167 * a * (1.0 + z * (-1.0 / 3.0 + z * (0.1 + z * tail)));
  let t = 1.0 / (1.0 + 0.3275911 * a);
  let q = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
  let p = 0.254829592 + t * (-0.284496736 + t * q);
  let y = select(1.0 - t * p * exp(-z), near, a < 0.5);
  let negative = bitcast<u32>(x) & 0x80000000u;
  return select(bitcast<f32>(bitcast<u32>(y) | negative), x, isnan_f32(x));
}""",
    # An error in y log2|x| is magnified, so the logarithm is kept in two parts, and factors are
    # cut to 12 bits where their product has to be exact.
    "pow_f32": f"""(x: f32, y: f32) -> f32 {{
  let x_size = bitcast<u32>(x) & 0x7fffffffu;
  let y_size = bitcast<u32>(y) & 0x7fffffffu;
  let n = (i32(x_size) - 0x3f3504f3) >> 23u;
  let m = bitcast<f32>(i32(x_size) - (n << 23u));
  let f = keep(m - 1.0);
  let s = f / (m + 1.0);
  let d = cut(m + 1.0);
  let s_low = (keep(f - cut(s) * d) - cut(s) * keep(m - keep(d - 1.0))) / (m + 1.0);
  let z = s * s;
  let tail = s_low + s * z * (1.0 / 3.0 + z * (0.2 + z * (1.0 / 7.0 + z * (1.0 / 9.0 + z / 11.0))));
  let p = keep(2.884765625 * cut(s));
  let q = keep(6.244567779e-4 * cut(s) + 2.885390082 * tail);
  let high = cut(f32(n) + p + q);
  let low = keep(keep(p - keep(high - f32(n))) + q);
  let held = clamp(y, -1e20, 1e20);
  let exact = keep(cut(held) * high);
  let rest = keep(held - cut(held)) * high + held * low;
  let whole = round(clamp(exact + rest, -200.0, 200.0));
  let power = exp2(clamp(keep(exact - whole) + rest, -1.0, 1.0));
  let half = i32(whole) >> 1u;
  let scaled = bitcast<f32>(bitcast<i32>(power) + (half << 23u));
  var size = scaled * bitcast<f32>((i32(whole) - half + 127) << 23u);
  let extreme = (x_size < 0x00800000u) | (x_size == 0x7f800000u);
  size = select(size, select(0.0, {_INFINITY}, (x_size == 0x7f800000u) == (y > 0.0)), extreme);
  let integer = floor(held) == held;
  let odd = integer & (floor(held * 0.5) != held * 0.5);
  var r = bitcast<f32>(bitcast<u32>(size) | select(0u, bitcast<u32>(x) & 0x80000000u, odd));
  r = select(r, {_NAN}, isnan_f32(x) | isnan_f32(y) | ((x < 0.0) & !extreme & !integer));
  return select(r, 1.0, (y_size == 0u) | (bitcast<u32>(x) == 0x3f800000u));
}}""",
}


# For a GPU whose own division and exp2 handle zeros, infinities and NaN. The reciprocal of a huge
# divisor is still flushed to zero.
PLAIN_TANH = _tanh("abs(x)", "signed_y")
PLAIN_QUOTIENT = """(a: f32, b: f32) -> f32 {
  let scale = keep(select(1.0, 0.25, (bitcast<u32>(b) << 1u) > 0xfc000000u));
  return keep(keep(a * scale) / keep(b * scale));
}"""

# Restoring division, for a driver whose own 64-bit division cannot be used.
LONG_DIVISION = """(a: u64, b: u64) -> u64 {
  if (((a | b) >> 32u) == 0lu) { return u64(u32(a) / u32(b)); }
  var quotient = 0lu;
  var rest = a;
  for (var bit = 64u; bit > 0u; bit--) {
    if ((rest >> (bit - 1u)) >= b) {
      rest -= b << (bit - 1u);
      quotient |= 1lu << (bit - 1u);
    }
  }
  return quotient;
}"""


def prelude_for(code: str, overrides: Mapping[str, str]) -> list[str]:
    """Return the definitions of the helpers that the code calls, directly or indirectly."""
    needed: list[str] = []
    for name, definition in reversed(_FUNCTIONS.items()):
        if any(f"{name}(" in text for text in (code, *needed)):
            needed.insert(0, f"fn {name}{overrides.get(name, definition)}")
    return needed
