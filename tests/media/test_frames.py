import gc
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import polytape as pt
from polytape_media import Frame, Plane, normalize, resize
from polytape_webgpu import Shader, Texture
from tests.media.oracle import CHANNELS, COEFFICIENTS, distance, noise, rgba
from tests.raw.sources import TINT
from tests.support import BACKENDS, open_engine

SIZES = (321, 241, 7), (16, 8, 0), (1, 1, 3)


@pytest.mark.parametrize("format", CHANNELS)
def test_every_format_matrix_and_range_is_rounded_from_float64(engine, format):
    colours = COEFFICIENTS if format in ("nv12", "yuv420p", "gray8") else [("bt601", "limited")]
    cases = [noise(format, *size, *tags) for tags in colours for size in SIZES]
    found = pt.jit(lambda frames: [frame.to_rgba() for frame in frames])([x for x, _ in cases])
    for tensor, case in zip(found, cases, strict=True):
        assert tensor.dtype == pt.uint8 and distance(tensor, rgba(*case)) <= 0.501


def test_a_device_frame_matches_a_host_frame(engine):
    frame, planes = noise("nv12", 37, 21, 5, "bt601", "limited")
    expected, uploaded = rgba(frame, planes), frame.to(engine)
    assert isinstance(uploaded.planes[0].data, pt.Tensor)
    assert uploaded.to_rgba().tolist() == frame.to_rgba().tolist()
    assert distance(uploaded.to_rgb(), expected[..., :3]) <= 0.501
    assert distance(uploaded.to_rgb(pt.float32), expected[..., :3]) < 1e-3
    assert all(map(np.array_equal, uploaded.arrays(), planes))


@pytest.mark.parametrize(
    ("matrix", "range", "expected"),
    [
        ("bt601", "limited", [81, 90, 240]),
        ("bt601", "full", [76, 85, 255]),
        ("bt709", "limited", [63, 102, 240]),
        ("bt709", "full", [54, 99, 255]),
    ],
)
def test_pure_red_has_the_published_values(reference, matrix, range, expected):
    red = Frame.from_array(np.full((2, 2, 3), (255, 0, 0), np.uint8)).to_nv12(matrix, range)
    luma, chroma = red.arrays()
    assert [luma[0, 0, 0], *chroma[0, 0]] == expected


def test_chroma_downsampling_averages_each_block_at_odd_sizes(engine):
    frame, (pixels,) = noise("bgra32", 35, 19, 4)
    black, a, b, c, d, e = COEFFICIENTS["bt601", "limited"]
    decoding = np.array([[a, 0, b], [a, -c, -d], [a, e, 0]])
    yuv = pixels[..., 2::-1] @ np.linalg.inv(decoding).T + [black, 128, 128]
    blocks = np.pad(yuv[..., 1:], [(0, 1), (0, 1), (0, 0)], "edge").reshape(10, 2, 18, 2, 2)
    frame.time = 1.5
    for format in ("nv12", "yuv420p"):
        made = frame.convert(format, "bt601", "limited")
        luma, *chroma = made.arrays()
        assert (made.format, made.matrix, made.range, made.time) == (
            format,
            "bt601",
            "limited",
            1.5,
        )
        assert distance(luma, yuv[..., :1]) <= 0.502
        assert distance(np.concatenate(chroma, 2), blocks.mean((1, 3))) <= 0.502


def test_repacking_between_formats_is_lossless(engine):
    frame, planes = noise("yuv420p", 35, 19, 4, "bt709", "limited")
    assert all(map(np.array_equal, frame.to_nv12().convert("yuv420p").arrays(), planes))
    frame, (pixels,) = noise("rgba32", 5, 3, 1)
    assert np.array_equal(frame.convert("bgra32").arrays()[0], pixels[..., [2, 1, 0, 3]])


def test_gray_is_luma_in_the_full_range(reference):
    frame, (luma, _) = noise("nv12", 6, 4, 0, "bt709", "limited")
    expected = ((luma - 16.0) * 255 / 219).clip(0, 255)
    assert distance(frame.convert("gray8").arrays()[0], expected) <= 0.501


def test_planes_accept_common_buffer_types(reference):
    whole = np.random.default_rng(0).integers(256, size=(9, 12), dtype=np.uint8)
    part = whole[1:5, 2:8]
    planes = [
        Plane(part),
        Plane(part, 12),
        Plane(np.asfortranarray(part)),
        Plane(part.tobytes()),
        Plane(bytearray(whole.tobytes()), 12, 14),
        Plane(memoryview(whole), 12, 14),
        Plane(pt.asarray(whole), offset=14),
        Plane(part[::-1].copy()[::-1]),
    ]
    for plane in planes:
        frame = Frame("gray8", 6, 4, planes=[plane])
        assert np.array_equal(frame.to_rgba().numpy()[..., 0], part)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "LA", "CMYK", "YCbCr", "HSV"])
def test_a_pillow_image_gives_its_colours(reference, mode):
    image = Image.fromarray(noise("rgb24", 9, 5)[1][0]).convert(mode)
    assert np.array_equal(Frame.from_array(image).to_rgba(), image.convert("RGBA"))


def test_chroma_need_not_follow_the_luma(reference):
    coded = np.random.default_rng(0).integers(256, size=(24, 8), dtype=np.uint8)
    frame = Frame("nv12", 6, 10, [Plane(coded, 8), Plane(coded, 8, 16 * 8)])
    planes = [coded[:10, :6, None], coded[16:21, :6].reshape(5, 3, 2)]
    assert distance(frame.to_rgba(), rgba(frame, planes)) <= 0.501


@pytest.mark.parametrize("format", ["nv12", "yuv420p"])
def test_one_array_holds_all_planes(reference, format):
    frame, planes = noise(format, 6, 10)
    packed = np.concatenate([x.ravel() for x in planes]).reshape(15, 6)
    for data in (packed, pt.asarray(packed), np.asfortranarray(packed)):
        assert Frame.from_array(data, format).to_rgba().tolist() == frame.to_rgba().tolist()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("format", "sizes", "named"),
    [
        ("nv12", (321 * 241 - 1, 322 * 121), r"plane 0 \(luma\)"),
        ("nv12", (321 * 241, 320 * 120), r"plane 1 \(chroma\)"),
        ("yuv420p", (321 * 241, 161 * 121, 161 * 121 - 1), r"plane 2 \(Cr\)"),
        ("rgb24", (321 * 241,), r"plane 0 \(RGB\)"),
    ],
)
def test_a_short_plane_is_refused_by_name(reference, format, sizes, named, on_device):
    make = pt.zeros if on_device else np.zeros
    with pytest.raises(pt.ShapeError, match=f"{named} of {format} is too short"):
        Frame(format, 321, 241, [Plane(make(size, dtype=pt.uint8)) for size in sizes])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Frame("yuyv", 2, 2, []), "format must be one of"),
        (lambda: Frame("nv12", 2, 2, [Plane(bytes(9))]), r"2 planes \(luma, chroma\)"),
        (lambda: Frame("rgb24", 4, 2, [Plane(bytes(99), 4)]), "stride of 4.*needs 12"),
        (lambda: Frame("gray8", 2, 2, [Plane(bytes(9), -2)]), "stride.*at least 0"),
        (lambda: Frame("rgb24", 2, 2, [Plane(np.zeros((2, 2, 4), np.uint8))]), "3 channels"),
        (lambda: Frame.from_array(np.zeros((2, 2))), "must be uint8"),
        (lambda: Frame("gray8", 0, 2, [Plane(bytes(9))]), "width"),
        (lambda: Frame("gray8", 2.0, 2, [Plane(bytes(9))]), "integer"),
        (lambda: Frame("gray8", 2, 2, [bytes(9)]), "list of Plane"),
        (lambda: Frame("gray8", 2, 2, [Plane("text")]), "takes bytes"),
        (lambda: Frame("gray8", 2, 2, [Plane(np.zeros(9))]), "uint8, not float64"),
        (lambda: Frame("gray8", 2, 2, [Plane(bytes(9))], range="tv"), "full, limited"),
        (lambda: Frame.from_array(np.zeros((3, 4, 5), np.uint8)), r"\(3, 4, 5\)"),
        (lambda: Frame.from_array(np.zeros((4, 4), np.uint8), "nv12"), "even"),
        (lambda: Frame.from_array(np.zeros((4, 4, 3), np.uint8), "bgra32"), "4 channels"),
    ],
)
def test_invalid_frames_give_a_clear_error(make, message):
    with pytest.raises(pt.PolytapeError, match=message):
        make()


def test_a_frame_is_a_run_time_input_and_can_be_a_result(engine):
    recordings = []

    @pt.jit
    def step(frame):
        recordings.append(frame.width)
        return Frame.from_array(255 - frame.to_rgb()).convert("rgba32")

    for seed in range(3):
        frame, planes = noise("nv12", 10, 6, 2, seed=seed)
        frame.time = seed
        assert (
            distance(255 - step(frame).arrays()[0][..., :3], rgba(frame, planes)[..., :3]) < 0.501
        )
    assert recordings == [10]
    (replayed,) = engine.run(step.tape(frame).to_bytes(), *frame.buffers)
    assert np.array_equal(replayed, step(frame).arrays()[0])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_ten_thousand_frames_run_in_constant_memory(backend):
    data = np.zeros((96, 64), np.uint8)
    with open_engine(backend) as engine:
        step = pt.jit(lambda frame: normalize(resize(frame, 8, 8)))
        if backend == "webgpu":
            tint, result = Shader(TINT), Texture(8, 8)

        size = 4096 if engine.device.kind == "discrete" else 8
        load, square = pt.ones((size, size)), pt.jit(lambda x: x @ x)

        def state_after(frames, lagging=False):
            for i in range(frames):
                frame = Frame.from_array(data + i % 256, "nv12", time=i)
                step(frame)
                assert frame.to_nv12().to_rgba().numpy()[0, 0, 3] == 255
                if lagging:
                    square(load)
                if backend == "webgpu":
                    frame.textures()
                    tint.bind(frame, result, ((1, 1, i), (8, 8))).dispatch()
            gc.collect()
            use = engine.memory()
            return use.live_buffers, use.live_textures, use.allocations, resident_bytes()

        # A driver keeps the memory for its deepest queue, which another process on the GPU can
        # deepen at any time. The warm-up therefore makes the GPU fall behind on purpose.
        *before, resident = state_after(300, lagging=True)
        *after, later = state_after(10_000)
        assert after == before and later - resident < 4 << 20
