"""Channel layouts, and level-preserving downmixing and upmixing between them."""

from __future__ import annotations

import functools
from typing import Any

import av
import numpy as np

from polytape_media._errors import MediaError, check_integer

# Three channels are 3.0 rather than 2.1, because an encoder would low-pass the LFE channel.
_LAYOUTS = ("mono", "stereo", "3.0", "4.0", "5.0", "5.1", "6.1", "7.1")


def layout_of(channels: int) -> str:
    return _LAYOUTS[check_integer(channels, "the channels", 1, len(_LAYOUTS)) - 1]


def samples_of(frame: Any) -> np.ndarray:
    """Copy a planar float PyAV frame to an array of shape (channels, count)."""
    return np.stack([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes])


@functools.cache
def _mixing_matrix(source: str, target: str) -> np.ndarray:
    """Return FFmpeg's weights as a (target, source) matrix, with each row scaled to sum to 1.

    FFmpeg preserves the power of uncorrelated channels, so a signal in both stereo channels gains 3
    dB in mono and clips. The scaled weights preserve its amplitude, and no mix exceeds its inputs.
    """
    count, target_count = (av.AudioLayout(name).nb_channels for name in (source, target))
    if source.endswith(" channels"):  # The file does not specify a layout.
        if target_count == 1:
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
            f"{source} cannot be mixed to {target}: read the channels unchanged and mix them "
            "yourself"
        ) from None
    sums = np.abs(weights).sum(1, keepdims=True)
    return weights / np.where(sums, sums, 1)


def remix(samples: np.ndarray, source: str, target: str) -> np.ndarray:
    """Mix samples to another layout. One with the same channel count takes them unchanged."""
    if len(samples) == av.AudioLayout(target).nb_channels:
        # AAC puts the back centre last, while other codecs and the writers put it fifth.
        return samples[[0, 1, 2, 3, 6, 4, 5]] if source == "6.1(back)" else samples
    matrix = _mixing_matrix(source, target)
    # Unlike a matmul, this loop rounds the same way wherever a sample lies in its chunk.
    total = np.zeros((len(matrix), samples.shape[1]))
    for weights, channel in zip(matrix.T, samples, strict=True):
        total += weights[:, None] * channel
    return total.astype(np.float32)
