"""Media files that PyAV makes by itself, with what our writers never put in one."""

from fractions import Fraction

import av
import numpy as np


def pictures(count, width=64, height=48):
    """A texture that moves, so that frames refer to one another, with noise to give them bulk."""
    rng = np.random.default_rng(0)
    texture = rng.integers(40, 200, (height, width, 3))
    noise = rng.integers(0, 40, (count, height, width, 3))
    return [(np.roll(texture, i, 1) + noise[i]).astype(np.uint8) for i in range(count)]


def encode(path, codec, images, *, ticks=None, options=None, muxer=None, **shown):
    """`ticks` are in 25ths of a second. `shown` may have a display `matrix` and an `aspect`."""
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
    """A stream copy of the packets whose numbers are kept, earlier by `shift` seconds."""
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
    """The position and the size of each."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def contents(frames):
    return [(frame.time, frame.arrays()[0].tobytes()) for frame in frames]
