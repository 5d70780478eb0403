"""Random frames, and a float64 reference conversion from the published coefficients."""

import numpy as np

from polytape_media import Frame, Plane

# The black level, the luma gain, and the coefficients of Cr in R, Cb in G, Cr in G and Cb in B.
COEFFICIENTS = {
    ("bt601", "limited"): (16, 1.164384, 1.596027, 0.391762, 0.812968, 2.017232),
    ("bt601", "full"): (0, 1, 1.402, 0.344136, 0.714136, 1.772),
    ("bt709", "limited"): (16, 1.164384, 1.792741, 0.213249, 0.532909, 2.112402),
    ("bt709", "full"): (0, 1, 1.5748, 0.187324, 0.468124, 1.8556),
    ("bt2020", "limited"): (16, 1.164384, 1.678674, 0.187326, 0.650424, 2.141772),
}
CHANNELS = {
    "rgba32": [4],
    "bgra32": [4],
    "rgb24": [3],
    "bgr24": [3],
    "gray8": [1],
    "nv12": [1, 2],
    "yuv420p": [1, 1, 1],
}


def noise(format, width, height, padding=0, matrix="bt709", range="full", seed=0):
    """Return a random frame in one buffer, with random padding, and its planes as arrays."""
    rng = np.random.default_rng(seed)
    data = rng.integers(256, size=4 * (width + padding + 1) * (height + 9), dtype=np.uint8)
    planes, arrays, offset = [], [], padding
    for i, channels in enumerate(CHANNELS[format]):
        rows, columns = ((n + 1) // 2 if i else n for n in (height, width))
        stride = columns * channels + padding
        planes.append(Plane(data, stride, offset))
        own = data[offset : offset + rows * stride].reshape(rows, stride)
        arrays.append(own[:, : columns * channels].reshape(rows, columns, channels))
        offset += (rows + bool(padding)) * stride
    return Frame(format, width, height, planes, matrix, range), arrays


def rgba(frame, planes=None):
    planes = [x.astype(np.float64) for x in planes or frame.arrays()]
    first, opaque = planes[0], np.full((frame.height, frame.width, 1), 255)
    if frame.format in ("rgba32", "bgra32"):
        return first if frame.format == "rgba32" else first[..., [2, 1, 0, 3]]
    if frame.format in ("rgb24", "bgr24"):
        return np.concatenate([first if frame.format == "rgb24" else first[..., ::-1], opaque], 2)
    black, a, b, c, d, e = COEFFICIENTS[frame.matrix, frame.range]
    luma, u, v = a * (first - black), 0, 0
    if frame.format != "gray8":
        chroma = np.concatenate(planes[1:], 2).repeat(2, 0).repeat(2, 1) - 128
        u, v = np.split(chroma[: frame.height, : frame.width], 2, 2)
    return np.concatenate([luma + b * v, luma - c * u - d * v, luma + e * u, opaque], 2).clip(
        0, 255
    )


def resized(image, width, height):
    for size in (height, width):
        centres = np.clip((np.arange(size) + 0.5) * len(image) / size - 0.5, 0, len(image) - 1)
        below, fraction = centres.astype(int), centres[:, None, None] % 1
        above = np.minimum(below + 1, len(image) - 1)
        image = (image[below] * (1 - fraction) + image[above] * fraction).swapaxes(0, 1)
    return image


def distance(found, expected):
    assert found.shape == expected.shape
    return np.abs(np.asarray(found).astype(np.float64) - expected).max()
