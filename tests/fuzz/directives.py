"""Fuzz target for shader preprocessing: directives, constants, and wrapping a body."""

import enum

import numpy as np

from polytape_pipeline import ExpressionError
from polytape_pipeline._steps import shader_wrapper
from polytape_pipeline._steps.preprocessor import (
    MAX_LENGTH,
    Template,
    referenced_parameters,
    with_constants,
)

MODULES = ["polytape_pipeline._steps.preprocessor", "polytape_pipeline._steps.shader_wrapper"]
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
    """Return the preprocessed shader, or None if the source is rejected."""
    try:
        expanded = Template(source).expanded(values)
        assert len(expanded) <= MAX_LENGTH + len(source)
        if "#" not in source and "${" not in source:
            assert expanded == "\n".join(source.removeprefix("\ufeff").splitlines())
        whole = shader_wrapper.complete_shader(
            expanded, 2, 1, 64, np.dtype("f4"), within_input=True
        )
        return shader_wrapper.with_access(with_constants(whole.source, values), ["a"])
    except ExpressionError as error:
        assert len(str(error)) < 1000
        return None


def check(data):
    source = data.decode(errors="replace")
    found = outcome(source, VALUES)
    if found is None:
        return
    assert SECRET not in found or SECRET in source
    # Parameters that the source does not name trigger no recompilation, so they must not matter.
    assert (
        outcome(source, {name: VALUES[name] for name in referenced_parameters(source, VALUES)})
        == found
    )
