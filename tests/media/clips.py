"""Creates media files directly with PyAV, including features that the writers never produce."""

from fractions import Fraction

import av
import numpy as np


def pictures(count, width=64, height=48):
    """Return a moving texture, which is inter-coded, with noise so that packets are large."""
    rng = np.random.default_rng(0)
    texture = rng.integers(40, 200, (height, width, 3))
    noise = rng.integers(0, 40, (count, height, width, 3))
    return [(np.roll(texture, i, 1) + noise[i]).astype(np.uint8) for i in range(count)]


def encode(path, codec, images, *, ticks=None, options=None, muxer=None, **shown):
    """Encode a clip. `ticks` are in 1/25 s, and `shown` may set a `matrix` and an `aspect`."""
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, 25, {"g": "12", **(options or {})})
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = {"png": "rgb24", "gif": "rgb8"}.get(codec, "yuv420p")
        context.bit_rate = 400_000
        stream.set_display_matrix(shown.get("matrix"))
        if "aspect" in shown:
            context.sample_aspect_ratio = shown["aspect"]
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def remux(source, target, keep, shift=0):
    """Stream-copy the packets whose index passes `keep`, `shift` seconds earlier."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams[0], opaque=True)
        for number, packet in enumerate(old.demux()):
            if packet.size and keep(number):
                ticks = round(shift / packet.time_base)
                packet.stream, packet.pts = stream, packet.pts - ticks
                packet.dts = None if packet.dts is None else packet.dts - ticks
                new.mux(packet)
    return target


def packets(path):
    """Return the byte position and the size of each packet."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def contents(frames):
    return [(frame.time, frame.arrays()[0].tobytes()) for frame in frames]
