"""Fuzz target for the WGSL parser and rewriter, without a driver to reject bad source first."""

import contextlib
import warnings

import polytape as pt
from polytape.raw import Code
from polytape_webgpu import _interface, _rewriting
from polytape_webgpu.reflection import without_comments
from tests.raw.sources import AXPY, GELU
from tests.raw.test_wgsl import LAYOUT, OUT, PARTICLES

MODULES = ["polytape_webgpu"]
WORDS = [
    word.encode()
    for word in [
        "var<workgroup>",
        "var<storage,read_write>",
        "var<uniform>",
        "alias",
        "const",
        "override",
        "struct",
        "fn",
        "let",
        "enable",
        "subgroups",
        "array<",
        "atomic<",
        "vec3f",
        "mat2x3<",
        "f32",
        "u32",
        "@align(",
        "@size(",
        "@id(",
        "@group(0)",
        "@binding(1)",
        "@compute",
        "@workgroup_size(",
        "@builtin(local_invocation_index)",
        "texture_2d<f32>",
        "texture_storage_2d<",
        "sampler",
        "/*",
        "*/",
        "//",
        "{",
        "}",
        "(",
        ")",
        "<",
        ">",
        "<<",
        ";",
        ":",
        ",",
        "=",
        "/",
        "%",
        "-",
        "0",
        "1f",
        "0x7fu",
        "1e9",
        "max(",
        "N",
        "S",
    ]
]
LIMITS = {
    **{f"max-compute-workgroup-size-{axis}": 1024 for axis in "xyz"},
    "max-compute-invocations-per-workgroup": 1024,
    "max-compute-workgroup-storage-size": 32768,
}
LOCAL = """enable f16, subgroups;
@id(3) override N: u32 = 4; const M = (N << 1) / 2 % 5 - -1; alias A = array<atomic<u32>, M>;
struct S { a: A, @align(16) b: array<vec3<f32>, 2> } struct In { @builtin(workgroup_id) w: vec3u }
var<workgroup> s: array<S, max(N, 2)>;
@group(1) @binding(M) var image: texture_storage_2d<rgba8unorm, write>;
@group(1) @binding(0) var how: sampler;
@compute @workgroup_size(N, u32(2f)) fn main(given: In) { for (var i = 0;;) { s[i].b[0].x = 1; } }
"""


def seeds():
    sources = [GELU["webgpu"], AXPY["webgpu"], OUT + LAYOUT, OUT + PARTICLES, LOCAL]
    return [source.encode() for source in sources]


def check(data):
    text = data.decode(errors="replace")
    assert len(without_comments(text)) == len(text)
    with contextlib.suppress(pt.PolytapeError), warnings.catch_warnings(action="error"):
        code = Code.checked(text, None, None, {"N": 3} if "override N" in text else None)
        source = _rewriting.without_subgroups_directive(code.source)
        assert source.count("\n") == code.source.count("\n")
        found = _interface.read(source, code, LIMITS)
        declarations = [variable.declaration for variable in found.variables]
        widened = _rewriting.with_writable(found.source, declarations)
        assert widened.count("\n") == found.source.count("\n")
