import weakref

import numpy as np
import pytest

import polytape as pt
from polytape import op
from polytape_webgpu import Sampler, Shader, Texture
from polytape_webgpu._textures import FORMATS
from tests.media.oracle import CHANNELS, distance, noise, rgba
from tests.raw.sources import TINT
from tests.support import close, normal, open_engine


def tinted(image, tint=(1, 1, 1)):
    result, size = Texture(image.width, image.height), (image.width, image.height)
    Shader(TINT).bind(image, result, {"tint": tint, "size": size}).dispatch(5, 3)
    return result.read()


def test_a_shader_binds_textures_and_a_parameter_struct(webgpu):
    _, (pixels,) = noise("rgba32", 37, 21)
    found = tinted(Texture.from_array(pixels), (1, 0.5, 0.25))
    assert distance(found, pixels * [1, 0.5, 0.25, 1]) <= 0.6


def test_every_format_round_trips_with_rows_of_any_length(webgpu):
    for format, (dtype, channels) in FORMATS.items():
        data = op.random_array(np.random.default_rng(0), (5, 67, channels), dtype)
        texture = Texture(67, 5, format)
        assert not texture.read().any()
        texture.write(data)
        assert np.array_equal(texture.tensor(), data), format
        texture.write(pt.asarray(data[::-1]))
        assert np.array_equal(texture.read(), data[::-1]), format
        texture.free()
        assert not Texture(67, 5, format).read().any(), format


@pytest.mark.parametrize("format", CHANNELS)
def test_a_frame_binds_as_its_colours_or_as_its_planes(webgpu, format):
    frame, planes = noise(format, 37, 21, 5, "bt601", "limited")
    assert distance(tinted(frame), rgba(frame, planes)) <= 0.501
    for textures in (frame.textures(), frame.to(webgpu).textures()):
        for texture, plane in zip(textures, planes, strict=True):
            plane = plane[..., ::-1] if format == "bgr24" else plane
            assert np.array_equal(texture.read()[..., : plane.shape[2]], plane)
        if format == "bgra32":
            assert distance(tinted(textures[0]), rgba(frame, planes)) == 0


SAMPLED = """
@group(0) @binding(0) var table: texture_3d<f32>;
@group(0) @binding(1) var layers: texture_2d_array<i32>;
@group(0) @binding(2) var blend: sampler;
@group(0) @binding(3) var<storage, read_write> out: vec2f;
@compute @workgroup_size(1) fn main() {
    out.x = textureSampleLevel(table, blend, vec3f(0.5), 0).x;
    out.y = f32(textureLoad(layers, vec2(1, 0), 1, 0).x);
}"""


def test_3d_and_layered_textures_can_be_sampled(webgpu):
    table, layers, out = normal(2, 2, 2, 1), np.arange(8, dtype=np.int16), pt.zeros(2)
    layered = Texture.from_array(pt.asarray(layers.reshape(2, 2, 2, 1)), dimension="2d")
    kernel = Shader(SAMPLED).bind(Texture.from_array(table), layered, Sampler(), out)
    kernel.dispatch()
    close(out, [table.mean(), 5], 1e-2)
    unfilterable = Texture.from_array(table)
    unfilterable._filterable = False  # As on a device without float32-filterable.
    kernel.bind(table=unfilterable, blend=Sampler("nearest")).dispatch()
    assert out[0].item() in table


def free_once_bound(kernel):
    kernel.bind(image=(texture := Texture(4, 4))).dispatch()
    texture.free()
    kernel.dispatch()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.bind(image=pt.zeros(4)), "takes a Texture"),
        (
            lambda k: k.bind(image=Texture(4, 4, "r8uint")),
            "texture_2d<f32>, and got a 2d .* r8uint",
        ),
        (lambda k: k.bind(result=Texture(4, 4, "r32float")), "rgba8unorm"),
        (lambda k: k.bind(image=(one := Texture(4, 4)), result=one).dispatch(), "have one texture"),
        (lambda k: k.bind(image=noise("nv12", 4, 4)[0].to(pt.Engine("webgpu"))), "another engine"),
        (lambda k: k.bind(params=Texture(4, 4)), "params"),
        (free_once_bound, "texture of 'image' has been freed"),
        (lambda k: k.as_op("tint")(pt.zeros(4)), "is no buffer"),
        (lambda k: Texture(0, 4), "from 1 to"),
        (lambda k: Texture(4, 2**20), "from 1 to"),
        (lambda k: Texture(4, 4, "rgb8"), "no format"),
        (lambda k: Texture.from_array(np.zeros((4, 4, 3), np.uint8)), "1, 2 or 4 channels"),
        (lambda k: Texture(4, 4).write(np.zeros((4, 4, 4))), "takes uint8"),
        (lambda k: Texture(4, 2).write(np.zeros((4, 2, 4), np.uint8)), "shape"),
        (lambda k: Sampler("cubic"), "nearest"),
    ],
)
def test_invalid_calls_raise_python_errors_and_lose_no_work(webgpu, call, message):
    kernel = Shader(TINT).bind(result=Texture(4, 4), params=((1, 1, 1), (4, 4)))
    queued = [pt.arange(4) + i for i in range(3)]
    with pytest.raises(pt.PolytapeError, match=message):
        call(kernel)
    assert queued[2].tolist() == [2, 3, 4, 5]


def test_textures_are_counted_and_a_shader_keeps_only_those_that_are_bound():
    with open_engine("webgpu") as engine:
        result = Texture(4, 4)
        kernel = Shader(TINT).bind(result=result, params=((1, 1, 1), (4, 4)))
        for _ in range(40):
            kernel.bind(image=noise("nv12", 4, 4)[0]).dispatch()
        assert engine.memory().live_textures == 2
        kernel.free()
        result.free()
        assert engine.memory().live_textures == 0
        kept = Texture(4, 4)
    with pytest.raises(pt.DeviceError, match="closed"):
        kept.read()


def test_a_loop_over_frames_creates_no_new_driver_objects(monkeypatch):
    with open_engine("webgpu") as engine:
        tint, sampled, out = Shader(TINT), Shader(SAMPLED), pt.zeros(2)
        layers = Texture(2, 2, "r16sint", depth=2)

        def step(i):
            frame, planes = noise("nv12", 8, 8, seed=i)
            with Texture(8, 8) as result:
                tint.bind(frame, result, ((1, 1, i % 2), (8, 8))).dispatch()
                assert distance(result.read(), rgba(frame, planes) * [1, 1, i % 2, 1]) <= 0.501
            table = Texture.from_array(np.full((2, 2, 2, 1), i, np.float16))
            sampled.bind(table, layers, Sampler(), out).dispatch()
            close(out, [i, 0])

        for i in range(30):
            step(i)
        for name in ("create_texture", "create_sampler", "create_bind_group"):
            monkeypatch.setattr(engine.context.memory._device, name, None)
        for i in range(30, 60):
            step(i)


def test_reusing_texture_memory_leaks_no_data_in_either_direction(webgpu):
    kernel, results, kept = Shader(TINT).bind(params=((1, 1, 1), (4, 4))), [], []
    for i in range(1, 25):
        pixels = np.full((4, 4, 4), i, np.uint8)
        image = Texture.from_array(pt.asarray(pixels) if i % 2 else pixels)
        results.append(Texture(4, 4))
        kernel.bind(image, results[-1]).dispatch()
        if i % 3 == 0:
            kept.append(image)
        elif i % 3 == 1:
            image.free()
    assert [np.unique(x.read()).tolist() for x in results] == [[i] for i in range(1, 25)]
    assert [np.unique(x.read()).tolist() for x in kept] == [[i] for i in range(3, 25, 3)]
    results[0].free()
    assert not Texture(4, 4).read().any()
    with pytest.raises(pt.ArgumentError, match="freed"):
        results[0].write(pixels)


def test_the_texture_cache_is_bounded_and_can_be_cleared():
    with open_engine("webgpu") as engine:
        sizes = [*((width, 1) for width in range(1, 13)), (4096, 2049)]
        images = [weakref.ref(Texture(*size).handle) for size in sizes]
        assert [image() is not None for image in images] == [False] * 4 + [True] * 8 + [False]
        engine.clear_caches()
        assert not any(image() for image in images)


def test_a_texture_accepts_common_array_shapes_and_dtypes(webgpu):
    image = np.arange(6, dtype=np.float32).reshape(2, 3)
    frozen, strided = np.broadcast_to(image, (2, 3)), np.repeat(image, 2, 1)[:, ::2]
    for given in (image.astype(">f4"), np.asfortranarray(image), strided, frozen, image.tolist()):
        (written := Texture(3, 2, "r32float")).write(given)
        for texture in (written, Texture.from_array(given)):
            assert texture.format == "r32float" and np.array_equal(texture.read()[..., 0], image)
