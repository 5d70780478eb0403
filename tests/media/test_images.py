import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from polytape_media import Frame, change_layout, crop, letterbox, letterbox_area, normalize, resize
from tests.media.oracle import CHANNELS, distance, noise, resized, rgba
from tests.support import close, normal

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def test_resizing_is_bilinear_with_half_pixel_centres(engine):
    frame, planes = noise("nv12", 37, 21, 3)
    sizes = (37, 21), (80, 50), (11, 7), (1, 1), (37, 7), (5, 64)
    found = pt.jit(lambda frame: [resize(frame, *size) for size in sizes])(frame)
    for tensor, size in zip(found, sizes, strict=True):
        assert distance(tensor, resized(rgba(frame, planes)[..., :3], *size)) < 1e-3


@pytest.mark.parametrize(("ours", "theirs"), [("bilinear",) * 2, ("nearest", "nearest-exact")])
def test_a_batch_and_its_gradient_agree_with_interpolate(reference, ours, theirs):
    x, weights = pt.asarray(normal(2, 9, 7, 3), requires_grad=True), normal(2, 4, 12, 3)
    expected = F.interpolate(pt.moveaxis(x, 3, 1), (4, 12), mode=theirs)
    found = []
    for y in (resize(x, 12, 4, ours), pt.moveaxis(expected, 1, 3)):
        x.grad = None
        (y * weights).sum().backward()
        found.append((y, x.grad))
    for pair in zip(*found, strict=True):
        close(*pair)


def test_resizing_keeps_uint8_and_the_rank_of_a_gray_image(engine):
    _, (pixels,) = noise("gray8", 13, 9)
    found = resize(pixels[..., 0], 20, 5)
    assert found.dtype == pt.uint8
    assert distance(found, resized(pixels.astype(float), 20, 5)[..., 0]) <= 0.501


@pytest.mark.parametrize(
    ("size", "area"), [((20, 20), (0, 4, 20, 11)), ((90, 30), (18, 0, 53, 30))]
)
def test_a_letterbox_is_centred_on_its_fill(engine, size, area):
    frame, planes = noise("yuv420p", 37, 21, 3)
    assert letterbox_area(37, 21, *size) == area
    left, top, width, height = area
    expected = np.full((*size[::-1], 3), (114.0, 7, 0))
    expected[top : top + height, left : left + width] = resized(
        rgba(frame, planes)[..., :3], width, height
    )
    assert distance(letterbox(frame, *size, fill=(114, 7, 0)), expected) < 1e-3


def test_a_crop_may_start_at_odd_pixels_and_move_without_compiling(engine):
    frame, planes = noise("nv12", 37, 21, 3)
    expected, follow = rgba(frame, planes)[..., :3], pt.jit(crop)
    assert distance(follow(frame, 3, 5, 8, 6), expected[5:11, 3:11]) < 1e-3
    for left, top in ((-4, 0), (30, 0), (0, 200)):
        with pytest.raises(pt.IndexingError, match="out of range"):
            follow(frame, np.int32(left), np.uint8(top), 8, 6).numpy()
    for x, y in ((3, 5), (29, 15), (0, 0)):
        moved = follow(frame, np.int32(x), np.uint8(y), 8, 6)
        for found in (moved, crop(frame, x, y, 8, 6)):
            assert distance(found, expected[y : y + 6, x : x + 8]) < 1e-3


def test_normalizing_and_layouts(engine):
    _, (pixels,) = noise("rgba32", 5, 4)
    close(normalize(pixels[..., :3], MEAN, STD), (pixels[..., :3] / 255 - MEAN) / STD)
    assert normalize(pixels, dtype=pt.float16).dtype == pt.float16
    planar = change_layout(pixels, swap_red_blue=True)
    assert np.array_equal(planar, pixels[None, ..., [2, 1, 0, 3]].transpose(0, 3, 1, 2))
    assert np.array_equal(change_layout(planar, "hwc", source="nchw", swap_red_blue=True), pixels)


CHAINS = {
    "down": lambda frame: resize(frame, 640, 360),
    "slightly-down": lambda frame: resize(frame, 1280, 720),
    "up": lambda frame: resize(crop(frame, 101, 51, 1001, 701), 3840, 2160),
    "boxed": lambda frame: letterbox(crop(frame, 1, 1, 1900, 1000), 1280, 1280, 114),
    "bytes": lambda frame: letterbox(frame.to_rgba()[..., :3], 1600, 1600, (1, 2, 3)),
    "nearest": lambda frame: resize(frame, 2000, 2000, "nearest"),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_whole_chain_at_full_size_is_one_kernel(unchained, chain):
    formats = CHANNELS if chain == "boxed" else ["nv12"]
    step = pt.jit(lambda frame: change_layout(normalize(CHAINS[chain](frame), MEAN, STD)))
    for format in formats:
        program = step.program(noise(format, 1920, 1080, 64)[0])
        assert len(program.kernels) == 1 and not program.arena_bytes, format


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: crop(x, 3, 0, 4, 2), "4 pixels from left = 3 do not lie within 6"),
        (lambda x: crop(x, 0, -1, 4, 2), "top must be at least 0"),
        (lambda x: crop(x, pt.asarray(1.0), 0, 4, 2), "one integer"),
        (lambda x: resize(x, 0, 2), "width"),
        (lambda x: resize(x, 2, 2, "cubic"), "bilinear, nearest"),
        (lambda x: resize(x[0, 0], 2, 2), "an image must have"),
        (lambda x: resize(x.astype(np.int32), 2, 2), "nearest"),
        (lambda x: letterbox(x, 2, 2, (1, 2)), "fill must be one number or 3"),
        (lambda x: letterbox(x, 2, 2, 300), "uint8 cannot hold"),
        (lambda x: normalize(x, 0, (1, 0, 1)), "std cannot be 0"),
        (lambda x: normalize(x, dtype=pt.uint8), "floating-point"),
        (lambda x: change_layout(np.stack([x, x]), "chw"), "cannot convert .* from nhwc to chw"),
    ],
)
def test_invalid_arguments_give_a_clear_error(reference, call, message):
    with pytest.raises(pt.PolytapeError, match=message):
        call(np.zeros((4, 6, 3), np.uint8))


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda a: np.stack([a, a], -1)[..., 0],
        lambda a: np.stack([a, a], 1)[:, 0],
        lambda a: np.flip(np.flip(a, 0).copy(), 0),
        lambda a: a.astype(a.dtype.newbyteorder(">")),
        lambda a: np.broadcast_to(a, a.shape),
    ],
    ids=["fortran", "strided", "padded", "upside-down", "big-endian", "read-only"],
)
def test_an_image_may_have_any_memory_layout(engine, form):
    pixels = np.arange(72, dtype=np.uint8).reshape(6, 4, 3)
    assert np.array_equal(Frame.from_array(form(pixels)).to_rgb(), pixels)
    assert np.array_equal(
        Frame.from_array(form(pixels[..., 0]), "nv12").arrays()[1].ravel(), pixels[4:, :, 0].ravel()
    )
    deep = pixels.astype(np.uint16) * 300
    boxed = letterbox(form(deep), 6, 6, fill=form(np.array([1, 2, 300]))).numpy()
    assert np.array_equal(boxed[:, 1:5], deep) and boxed[0, 0].tolist() == [1, 2, 300]
    assert np.array_equal(crop(form(deep), np.array(1), 2, 3, 4), deep[2:, 1:])


def test_an_image_can_be_a_list_of_equal_rows(reference):
    assert normalize([[2, 4]], np.array(1), scale=1).tolist() == [[1, 3]]
    with pytest.raises(pt.ShapeError, match="same length"):
        normalize([[2, 4], [1]])
