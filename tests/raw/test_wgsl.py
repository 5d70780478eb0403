import numpy as np
import pytest

import polytape as pt
from polytape_webgpu import Shader
from tests.support import close

OUT = "@group(0) @binding(0) var<storage, read_write> out: array<f32>;\n"

LAYOUT = """
const COUNT = 1u << 1;
alias Colour = vec3<f32>;
struct Light { colour: Colour, power: f32, }
struct Params {
    flag: u32, /* not /* a: member, */ here */
    size: vec2i, // nor: here,
    direction: vec3f,
    @align(16) @size(32) late: f32,
    turn: mat3x3<f32>,
    lights: array<Light, COUNT * 2 / 2>,
    rows: array<vec4<f32>, 2>,
    _pad: f32,
}
struct Items { count: u32, items: array<vec3f> }
@binding(3) @group(2) var<uniform> params: Params;
@group(2) @binding(1) var<storage, read> list: Items;
@compute @workgroup_size(COUNT) fn main() {
    let p = params;
    var found = array(
        f32(p.flag), f32(p.size.y), p.direction.z, p.late, p.turn[2].y, p.lights[1].colour.y,
        p.lights[1].power, p.rows[1].x, f32(arrayLength(&list.items)), list.items[2].y);
    for (var i = 0; i < 10; i++) { out[i] = found[i]; }
}"""
PARAMS = {
    "flag": True,
    "size": (0, -2),
    "direction": np.array([0, 0, 3.0]),
    "late": 4,
    "turn": [[0, 0, 0], [0, 0, 0], [0, 5, 0]],
    "lights": [((0, 0, 0), 0), {"power": 7, "colour": (0, 6, 0)}],
    "rows": [0, 0, 0, 0, 8, 0, 0, 0],
}


def test_values_are_laid_out_as_the_device_reads_them(webgpu):
    out, items = pt.zeros(10), {"count": 3, "items": np.arange(9).reshape(3, 3)}
    kernel = Shader(OUT + LAYOUT).bind(out=out, list=items).bind_slot(3, PARAMS, group=2)
    kernel.dispatch()
    assert out.tolist() == [1, -2, 3, 4, 5, 6, 7, 8, 3, 7] and kernel.threads == (2, 1, 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (PARAMS | {"flags": 1}, "params has no member 'flags'"),
        ({"flag": 1}, "also needs size, direction"),
        (PARAMS | {"size": (1, 2, 3)}, r"params.size takes numbers of the shape \(2,\)"),
        (PARAMS | {"size": (1.5, 2)}, "params.size takes int32"),
        (PARAMS | {"lights": [((0, 0, 0), 0)]}, "params.lights has 2 elements"),
        (PARAMS | {"rows": 1}, "params.rows is an array"),
        (3, "takes a dict"),
        (bytes(16), "needs at least 180 bytes"),
    ],
)
def test_a_value_that_does_not_fit_is_named(webgpu, value, message):
    with pytest.raises(pt.PolytapeError, match=message):
        Shader(OUT + LAYOUT).bind(params=value)


def test_a_struct_also_takes_raw_words_and_tensors(webgpu):
    source = """struct P { a: f32, b: f32, c: f32 } @group(0) @binding(1) var<uniform> p: P;
        @compute @workgroup_size(1) fn main() { out[0] += p.a + p.c; }"""
    out, words = pt.zeros(1), np.array([1, 2, 4], np.float32)
    kernel = Shader(OUT + source).bind(out)
    for value in (words, words.tobytes(), pt.asarray(words), words.view("f4,f4,f4")[0], (1, 2, 4)):
        kernel.bind(p=value).dispatch()
    assert out.item() == 25


PARTICLES = """struct Particle { place: vec3f, age: u32, speed: vec3f }
    @group(0) @binding(1) var<storage> all: array<Particle>;
    @group(0) @binding(2) var<storage> points: array<vec3f>;
    @group(0) @binding(3) var<storage> counts: array<i32>;
    @compute @workgroup_size(1) fn main() { out[0] = all[1].speed.z + f32(all[1].age); }"""


def test_a_structured_array_must_match_the_shaders_layout(webgpu):
    fields = [("place", "f4", 3), ("age", "u4"), ("speed", "f4", 3)]
    records, out = np.zeros(2, [*fields, ("unused", "f4")]), pt.zeros(1)
    records["age"], records["speed"] = 2, 0.5
    kernel = Shader(OUT + PARTICLES).bind(out)
    for given in (records, pt.Buffer.from_array(records)):
        kernel.bind(all=given).dispatch()
        assert out.item() == 2.5
    for wrong, message in (
        ({"all": np.zeros(2, fields)}, "elements of 32 bytes, and got 28"),
        ({"all": np.zeros(2, "f8,f8,f8,f8")}, "float32 at byte 0"),
        ({"all": np.zeros(8)}, "declared with float32 and uint32, and got float64"),
        ({"points": pt.zeros((4, 3))}, "room of four"),
        ({"counts": pt.zeros(4)}, "declared with int32, and got float32"),
        ({"counts": np.zeros(4, np.int16)}, "declared with int32, and got int16"),
    ):
        with pytest.raises(pt.PolytapeError, match=message):
            kernel.bind(**wrong)


@pytest.mark.parametrize(
    ("parameters", "group"),
    [
        ("@builtin(workgroup_id) w: vec3u,", "w"),
        ("@builtin( local_invocation_index ) tiles_: u32, @builtin(workgroup_id) w: vec3u", "w"),
        ("given: Given", "given.w"),
    ],
)
def test_workgroup_memory_starts_as_zeros(webgpu, parameters, group):
    source = f"""
        override WIDTH = 3u;
        struct Given {{ @builtin(workgroup_id) w: vec3u, @builtin(local_invocation_index) i: u32 }}
        struct Part {{ hits: array<atomic<i32>, 2>, seen: bool, turn: mat2x2f }}
        var<workgroup> parts: array<Part, 13>;
        var<workgroup> tiles: array<array<vec2f, 3>, WIDTH * 5>;
        var<workgroup> total: atomic<u32>;
        @compute @workgroup_size(WIDTH, max(1, 2),) fn /* ( */ main ({parameters}) {{
            atomicAdd(&total, 1);
            atomicAdd(&parts[12].hits[1], 10);
            let before = tiles[14][2].y + parts[7].turn[1].x + f32(parts[0].seen);
            workgroupBarrier();
            out[{group}.x] = before + f32(atomicLoad(&total)) + f32(atomicLoad(&parts[12].hits[1]));
            tiles[14][2].y = 100; parts[7].turn[1].x = 100; parts[0].seen = true;
        }}"""
    out = pt.zeros(300)
    Shader(OUT + source).bind(out).dispatch(300)
    assert set(out.tolist()) == {66}


def test_options_that_the_source_contradicts_are_refused(webgpu):
    source = "override n = 4u; @compute @workgroup_size(n) fn main() {}"
    for options, message in (
        ({"threads": 8}, "has .4, 1, 1. threads"),
        ({"constants": {"n": 5000}}, "beyond this kernel's limits"),
        ({"constants": {"n": 1.5}}, "is an integer"),
        ({"constants": {"m": 1}}, "no override 'm'"),
    ):
        with pytest.raises(pt.ArgumentError, match=message):
            Shader(source, **options)


def test_only_what_the_entry_point_reaches_must_be_bound(webgpu):
    source = """
        @group(0) @binding(1) var<storage> spare: array<f32>;
        @group(0) @binding(1) var<uniform> other: f32;
        @group(1) @binding(0) var<storage> deep: array<f32>;
        struct Named { spare: f32 }
        fn first(spare: f32) -> f32 { { let deep = 1.0; } let deep = deep[0]; return deep + spare; }
        @compute @workgroup_size(1) fn main() { let other = Named(2); out[0] = first(other.spare); }
        @compute @workgroup_size(1) fn second() { out[0] = other; }"""
    out = pt.zeros(1)
    Shader(OUT + source).bind(out, [5]).dispatch()
    assert out.item() == 7
    Shader(OUT + source, "second").bind(out, spare=[1]).bind_slot(1, 9).dispatch()
    assert out.item() == 9


def test_an_array_ends_where_its_tensor_does_and_nothing_beyond_is_touched(webgpu):
    source = """@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
        out[id.x * 1000] = f32(arrayLength(&out)); }"""
    out, neighbour = pt.zeros(3), pt.zeros(3)
    Shader(OUT + source).bind(out).dispatch(100)
    assert out[0].item() == 3 and not pt.any(neighbour)


def test_directives_and_narrow_types_work_as_on_other_webgpu_hosts(webgpu):
    source = """\ufeffenable f16, subgroups;\r
        requires packed_4x8_integer_dot_product;\r
        diagnostic(off, derivative_uniformity);\r
        @id(7) override gain: f32 = 1; override WIDTH = 1u; const_assert 1 < 2;\r
        @group(0) @binding(0) var<storage, read_write> halves: array<f16>;\r
        @group(0) @binding(1) var<storage> pixels: array<u32>;\r
        @compute @workgroup_size(WIDTH) fn main(@builtin(local_invocation_index) i: u32) {\r
            halves[i] = f16(gain * f32(unpack4xU8(pixels[0])[i] * subgroupMax(1u)));\r
        }"""
    halves = pt.zeros(3, dtype=pt.float16)
    kernel = Shader(source, constants={"gain": 0.5, "WIDTH": 3})
    kernel.bind(halves, pt.asarray([1, 2, 3], dtype=pt.uint8)).dispatch()
    close(halves, [0.5, 1, 1.5])
    with pytest.raises(pt.DTypeError, match="declared with uint32, and got int64"):
        kernel.bind(pixels=np.arange(4))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no compute entry point"),
        ("#version 450", "at line 1"),
        ("fn helper() {}", "no compute entry point"),
        (
            "enable\nsubgroups;\n@compute @workgroup_size(1)\nfn main() { x = 1; }",
            "line 4: fn main",
        ),
        ("override q: u32; @compute @workgroup_size(q) fn main() {}", "'q'"),
        (
            "var<workgroup> w: array<f32, 99999>;"
            "@compute @workgroup_size(1) fn main() { w[0] = 1; }",
            "399996 bytes of workgroup memory",
        ),
        (
            "@group(0) @binding(0) var<storage> x: f32;\n@compute @workgroup_size(1)\n"
            "fn main() { x = 1; }",
            "line 3",
        ),
        (
            "@group(99) @binding(0) var<storage> x: f32;"
            "@compute @workgroup_size(1) fn main() { _ = x; }",
            "group",
        ),
    ],
)
def test_an_unsupported_shader_is_refused_at_creation(webgpu, source, message):
    with pytest.raises(pt.CompileError, match=message):
        Shader(source)


@pytest.mark.parametrize(
    "size",
    ["-7 / 2 + 5", "-7 % 4 + 5", "u32(1f / 2 * 4)", "u32(WIDE / 2 * 4) - 4", "u32(n / 2 * 2)"],
)
def test_size_expressions_are_evaluated_as_on_the_device(webgpu, size):
    source = f"""const WIDE: f32 = 3; override n = 1u; // A line can also end so:\u2028
        @compute @workgroup_size({size}) fn main(@builtin(local_invocation_index) i: u32) {{
            out[i] = f32(n); }}"""
    out = pt.zeros(8)
    kernel = Shader(OUT + source.replace("\u2028\n", "\u2028"), constants={"n": 3.0}).bind(out)
    kernel.dispatch()
    assert kernel.threads == (2, 1, 1) and out.tolist() == [3, 3, 0, 0, 0, 0, 0, 0]
