"""A shader's source on its way to the compiler: directives, constants, and a body's wrapping."""

import enum

import numpy as np

from polytape_pipeline import ExpressionError
from polytape_pipeline._steps import wrapping
from polytape_pipeline._steps.directives import LONGEST, Template, named_by, with_constants

MODULES = ["polytape_pipeline._steps.directives", "polytape_pipeline._steps.wrapping"]
SECRET = "§"
VALUES = {
    "ON": True,
    "OFF": 0,
    "N": 3,
    "W1": 0.5,
    "BIG": 2**62,
    "x-y": -1.5,
    "NAN": float("nan"),
    "DIGITS": " 2e3",
    "TEXT": SECRET,
    "MODE": enum.Enum("Mode", "slow fast").fast,
    "TINT": (1.0, -2.0),
    "TAPS": [0.123456789] * 500,
    "GRID": np.eye(2),
    "NONE": None,
}
WORDS = [b"\n#if ", b"\n#elif ", b"\n#else\n", b"\n#endif\n", b"\n#endfor\n", b"\n#for j in range("]
WORDS += b"${ } == != >= < // /* */ true fn return let const case @binding @compute".split()
WORDS += [b"var<storage>", *map(str.encode, VALUES), *(f"${{{x}}}".encode() for x in VALUES)]
SOURCES = [
    "#if MODE == fast\nreturn ${x-y};\n#elif N > x-y // why\nreturn TINT.x;\n#else\n#endif",
    "var s = 0.0;\r\n#for i in range(N)\r\n#for j in range(i)\r\n#if j != 1\r\n"
    "s += TAPS[i] * W${j} * W${i};\r\n#endif\r\n#endfor\r\n#endfor\r\noutput_0[index] = s;",
    "fn half(TEXT: f32) -> f32 { return TEXT / 2; } /* a /* b */ */\nreturn half(${DIGITS});",
    "@group(0) @binding(0) var<storage, read> a: array<f32>;\nconst N = 2;\n"
    "@compute @workgroup_size(${N}) fn main() { switch 1 { case MODE: {} default: {} } }",
]


def seeds():
    return [source.encode() for source in SOURCES]


def outcome(source, values):
    """The whole shader, or None."""
    try:
        expanded = Template(source).expanded(values)
        assert len(expanded) <= LONGEST + len(source)
        if "#" not in source and "${" not in source:
            assert expanded == "\n".join(source.removeprefix("\ufeff").splitlines())
        whole = wrapping.whole(expanded, 2, 1, 64, np.dtype("f4"), within_input=True)
        return wrapping.with_access(with_constants(whole.source, values), ["a"])
    except ExpressionError as error:
        assert len(str(error)) < 1000
        return None


def check(data):
    source = data.decode(errors="replace")
    if (found := outcome(source, VALUES)) is None:
        return
    assert SECRET not in found or SECRET in source
    # A change to any other parameter compiles nothing again, and so must change nothing.
    assert outcome(source, {name: VALUES[name] for name in named_by(source, VALUES)}) == found
