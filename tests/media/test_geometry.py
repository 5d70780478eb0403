from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import polytape as pt
from polytape_media import Frame, MediaError, VideoReader, VideoWriter, letterbox, letterbox_area
from tests.media.clips import encode, pictures

ORIENTATIONS = [(turns, mirror) for turns in range(4) for mirror in (False, True)]


def display_matrix(turns, mirror):
    """Return the matrix for anticlockwise quarter turns followed by a horizontal flip."""
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    sign = -1 if mirror else 1
    return [x << 16 for x in (sign * cos, -sin, 0, sign * sin, cos, 0, 0, 0)] + [1 << 30]


def shown(image, turns, mirror):
    return np.rot90(image, turns)[:, :: -1 if mirror else 1]


def display_aspect(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        size = stream.codec_context
        return size.width * float(stream.sample_aspect_ratio or 1) / size.height


@pytest.mark.parametrize(("turns", "mirror"), ORIENTATIONS)
@pytest.mark.parametrize("name", ["libx264.mp4", "png.mov", "ffv1.mkv"])
def test_frames_are_read_upright(reference, tmp_path, name, turns, mirror):
    codec, images = name.partition(".")[0], pictures(2)
    plain = VideoReader(encode(tmp_path / f"plain.{name}", codec, images))
    reader = VideoReader(
        encode(tmp_path / name, codec, images, matrix=display_matrix(turns, mirror))
    )
    for frame, stored in zip(reader, plain, strict=True):
        expected = shown(stored.to_rgb().numpy(), turns, mirror)
        assert np.array_equal(frame.to_rgb(), expected)
        assert (reader.height, reader.width) == expected.shape[:2]
    with av.open(str(reader.path)) as container:
        *_, last = container.decode()
    assert np.array_equal(Frame.from_av(last).to_rgb(), expected)
    assert mirror or last.rotation % 360 == 90 * turns


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_at_an_odd_size_matches_pillow(reference, tmp_path, orientation):
    image, exif = np.zeros((21, 35, 3), np.uint8), Image.Exif()
    image[:16, :16], exif[0x0112] = (200, 40, 40), orientation
    Image.fromarray(image).save(tmp_path / "photo.jpg", exif=exif)
    (frame,) = VideoReader(tmp_path / "photo.jpg")
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "photo.jpg")), int)
    assert np.abs(frame.to_rgb().numpy() - expected).mean() < 3


def test_a_rotation_that_is_not_a_multiple_of_90_is_rejected(tmp_path):
    matrix = [46341, -46341, 0, 46341, 46341, 0, 0, 0, 1 << 30]
    with pytest.raises(MediaError, match="multiples of 90"):
        list(VideoReader(encode(tmp_path / "a.mp4", "libx264", pictures(1), matrix=matrix)))


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize(
    "name", ["a.mp4", "a.mov", "a.mkv", "ffv1.mkv", "a.webm", "a.avi", "a.ts", "a.gif", "a.y4m"]
)
def test_a_copy_keeps_its_display_aspect_ratio(reference, tmp_path, name, turns):
    shape = {"matrix": display_matrix(turns, False), "aspect": Fraction(3, 2)}
    reader = VideoReader(encode(tmp_path / "source.mp4", "libx264", pictures(3), **shape))
    step = pt.jit(lambda frame: frame.to_nv12())
    codec = "ffv1" if name == "ffv1.mkv" else None
    with VideoWriter(tmp_path / name, 25, codec=codec) as writer:
        for frame in reader:
            assert frame.pixel_aspect == reader.pixel_aspect == Fraction(3, 2) ** (1 - 2 * turns)
            writer.write(step(frame.to()))
    assert display_aspect(tmp_path / name) == pytest.approx(0.5 if turns else 2, rel=0.003)
    if name in ("a.mp4", "a.mov", "a.mkv", "a.avi"):
        assert VideoReader(tmp_path / name).pixel_aspect == reader.pixel_aspect


def test_resizing_to_square_pixels_keeps_the_colours(reference, tmp_path):
    colour = np.full((48, 64, 3), (200, 60, 30), np.uint8)
    with VideoWriter(tmp_path / "a.webm", pixel_aspect=2) as writer:
        writer.write(colour)
    (frame,) = VideoReader(tmp_path / "a.webm")
    assert (frame.width, frame.height, frame.pixel_aspect) == (128, 48, 1)
    assert np.abs(frame.to_rgb().numpy() - colour[0, 0].astype(int)).max() <= 3


def test_a_file_has_one_pixel_aspect(reference, tmp_path):
    (image,) = pictures(1)
    with VideoWriter(tmp_path / "a.mp4") as writer:
        writer.write(Frame.from_array(image, pixel_aspect=4 / 3))
        writer.write(image)
        with pytest.raises(MediaError, match="pixel aspect 4/3, but got a frame with 1"):
            writer.write(Frame.from_array(image))
    assert [frame.pixel_aspect for frame in VideoReader(writer.path)] == [Fraction(4, 3)] * 2


@pytest.mark.parametrize("aspect", [0, -1, "wide", float("nan")])
def test_a_pixel_aspect_is_a_positive_number(aspect):
    with pytest.raises(pt.ArgumentError, match="pixel_aspect"):
        Frame.from_array(np.zeros((2, 2), np.uint8), pixel_aspect=aspect)


def test_letterbox_keeps_the_display_aspect_ratio(reference):
    frame = Frame.from_array(np.full((8, 8, 3), 255, np.uint8), pixel_aspect=2)
    assert letterbox_area(8, 8, 16, 16, pixel_aspect=2) == (0, 4, 16, 8)
    assert letterbox(frame, 16, 16).numpy()[:, 0, 0].tolist() == [0] * 4 + [255] * 8 + [0] * 4


def test_alpha_is_written_if_the_pixel_format_has_it(reference, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    with VideoWriter(tmp_path / "a.mov", codec="png", options={"pix_fmt": "rgba"}) as writer:
        writer.write(image)
    assert np.array_equal(next(iter(VideoReader(writer.path))).to_rgba(), image)
