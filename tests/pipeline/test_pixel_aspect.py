"""A written result has the pixel aspect of its frame, or asks for one where that is unknown."""

from fractions import Fraction

import numpy as np
import pytest

from polytape_media import Frame, MediaError, VideoReader, VideoWriter, crop, letterbox
from polytape_pipeline import StageBuilder
from tests.pipeline.support import run

WIDE = Fraction(4, 3)
IMAGE = np.zeros((48, 64, 3), np.uint8)
IMAGE[8:40, 20:44] = 255  # It is shown as a square.


def written(builder, path, aspect=WIDE, **options):
    with VideoWriter(path / "a.mp4", **options) as writer:
        run(builder, Frame.from_array(IMAGE, pixel_aspect=aspect)).write(writer)
    (frame,) = VideoReader(path / "a.mp4")
    return frame


def proportions(frame):
    bright = frame.to_rgb().numpy()[..., 0] > 128
    return float(frame.pixel_aspect * int(bright.any(0).sum()) / int(bright.any(1).sum()))


@pytest.mark.parametrize(
    "builder",
    [
        StageBuilder("s").op("abs").expression("x"),
        StageBuilder("s").apply(lambda frame: frame.to_nv12()),
        StageBuilder("s").cpu(lambda frame: frame).op("mean"),
    ],
)
def test_steps_that_leave_pixels_in_place_keep_their_aspect(reference, tmp_path, builder):
    assert written(builder, tmp_path).pixel_aspect == WIDE


@pytest.mark.parametrize(
    ("builder", "aspect"),
    [
        (StageBuilder("s").apply(lambda x: letterbox(x, 128, 96)), 1),
        (StageBuilder("s").apply(lambda x: letterbox(x, 64, 48)).op("abs"), 1),
        (StageBuilder("s").op("abs").apply(lambda x: letterbox(x, 96, 96, pixel_aspect=WIDE)), 1),
        (StageBuilder("s").apply(lambda x: crop(x, 8, 0, 48, 48)), WIDE),
        (StageBuilder("s").apply(lambda x: Frame.from_array(x.to_rgb())), WIDE),
        (StageBuilder("s").op("abs").cpu(np.rot90), 1 / WIDE),
    ],
)
def test_other_steps_need_the_writers_aspect_unless_pixels_are_square(
    reference, tmp_path, builder, aspect
):
    with pytest.raises(MediaError, match="Give the writer pixel_aspect"):
        written(builder, tmp_path)
    assert proportions(written(builder, tmp_path, pixel_aspect=aspect)) == pytest.approx(
        1, abs=0.03
    )
    assert written(builder, tmp_path, aspect=1).pixel_aspect == 1
