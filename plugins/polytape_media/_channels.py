"""Channel layouts, and downmixing and upmixing between them at an unchanged level."""

from __future__ import annotations

import functools
from typing import Any

import av
import numpy as np

from polytape_media._errors import MediaError, whole

# Three channels are not 2.1, whose third an encoder would cut down to its bass.
_LAYOUTS = ("mono", "stereo", "3.0", "4.0", "5.0", "5.1", "6.1", "7.1")


def layout_of(channels: int) -> str:
    return _LAYOUTS[whole(channels, "the channels", 1, len(_LAYOUTS)) - 1]


def samples_of(frame: Any) -> np.ndarray:
    """A copy of a PyAV frame of planar floats, as (channels, count)."""
    return np.stack([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes])


@functools.cache
def _mixing_matrix(source: str, target: str) -> np.ndarray:
    """FFmpeg's weights as (target, source) channels, with each row scaled to a sum of 1.

    FFmpeg's own keep the power of unrelated channels, so that a sound in both of two channels gains
    3 dB in mono, and clips. With these it keeps its amplitude, and no mix can exceed its inputs.
    """
    count, wanted = (av.AudioLayout(name).nb_channels for name in (source, target))
    if source.endswith(" channels"):  # The file does not say where its channels are.
        if wanted == 1:
            return np.full((1, count), 1 / count)
        source = _LAYOUTS[count - 1] if count <= len(_LAYOUTS) else source
    impulses = av.AudioFrame.from_ndarray(
        np.eye(count, dtype=np.float32).reshape(1, -1), "flt", source
    )
    impulses.rate = 48_000
    try:
        weights = samples_of(av.AudioResampler("fltp", target).resample(impulses)[0])
    except av.FFmpegError:
        raise MediaError(
            f"{source} cannot be mixed to {target}: read the channels as they are, and mix them"
        ) from None
    sums = np.abs(weights).sum(1, keepdims=True)
    return weights / np.where(sums, sums, 1)


def mixed(samples: np.ndarray, source: str, target: str) -> np.ndarray:
    """The samples in another layout. One with as many channels takes them as they are."""
    if len(samples) == av.AudioLayout(target).nb_channels:
        # AAC has the back centre last, where other codecs and the writers have it fifth.
        return samples[[0, 1, 2, 3, 6, 4, 5]] if source == "6.1(back)" else samples
    matrix = _mixing_matrix(source, target)
    # Unlike a matmul's, these sums are rounded alike wherever a sample lies in its piece.
    total = np.zeros((len(matrix), samples.shape[1]))
    for weights, channel in zip(matrix.T, samples, strict=True):
        total += weights[:, None] * channel
    return total.astype(np.float32)
