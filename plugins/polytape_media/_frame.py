"""The `Frame` class: the planes of a video frame, with its pixel format and colour metadata."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

import polytape as pt
from polytape.plugin import import_extra
from polytape_media import _pixels
from polytape_media._colour import MATRICES, RANGES
from polytape_media._errors import check_aspect, check_choice, check_integer
from polytape_media._fused import engine_of, fused
from polytape_media._ops import rows_of
from polytape_media._pixels import Layout
from polytape_media._planes import FORMATS, MAX_SIDE, YUV, Data, Plane, locate_planes, to_image

if TYPE_CHECKING:
    from polytape_webgpu import Texture

_BY_CHANNELS = {1: "gray8", 3: "rgb24", 4: "rgba32"}
_UNSPECIFIED = 2


class Frame:
    """A video frame, whose planes live on the host or on a device.

    A frame is a view of its data, and reads it at each use. A buffer can therefore be refilled for
    the next picture, and a host frame is uploaded by each call. Data with gaps inside its rows, or
    a foreign array that cannot be shared, is copied once instead. The fastest source is
    `engine.pinned(..., wait=False)`.

    Colour conversion uses fixed-point arithmetic, so every backend returns the same bytes. They
    equal the rounded float64 result, unless that is within 0.002 of a tie.

    A frame can be an argument or a result of a `pt.jit` function. Its data is a run-time input,
    while another size, stride, format or colour tag causes a new recording. Inside the function and
    in its result `time` is None, so pass it on yourself: `writer.write(step(frame), frame.time)`. A
    compiled tape is called as `program(*frame.buffers)`, and returns a frame as its buffers.

    Args:
        format: The pixel format. `"rgba32"`, `"bgra32"`, `"rgb24"`, `"bgr24"` and `"gray8"` have
            one plane. `"nv12"` has luma and interleaved CbCr, and `"yuv420p"` has luma, Cb and Cr.
            Both have one chroma sample for each 2x2 block, rounded up at odd sizes.
        width: The width in pixels, at most 16,384.
        height: The height in pixels, at most 16,384.
        planes: A `Plane` for each plane of the format.
        matrix: The YCbCr matrix: `"bt601"`, `"bt709"`, `"bt2020"`, `"smpte240m"` or `"fcc"`.
        range: `"full"` or `"limited"`. RGB is always full range.
        time: The presentation timestamp in seconds, available as the attribute `time`.
        primaries: The colour primaries, as a code point of ITU-T H.273. It is kept but not applied.
        transfer: The transfer function, likewise. HDR is therefore not tone-mapped.
        pixel_aspect: The sample aspect ratio, which is a pixel's displayed width divided by its
            height. It is preserved by `convert`, `to` and `pt.jit`.

    Example:
        >>> from polytape_media import Frame, Plane
        >>> luma, chroma = np.full((2, 2), 63, np.uint8), np.uint8([[102, 240]])
        >>> frame = Frame("nv12", 2, 2, [Plane(luma), Plane(chroma)], range="limited")
        >>> frame.to_rgb().numpy()[0, 0].tolist()
        [255, 1, 0]
    """

    def __init__(
        self,
        format: str,
        width: int,
        height: int,
        planes: Sequence[Plane],
        matrix: str = "bt709",
        range: str = "full",
        *,
        time: Fraction | float | None = None,
        primaries: int = _UNSPECIFIED,
        transfer: int = _UNSPECIFIED,
        pixel_aspect: Fraction | float = 1,
    ) -> None:
        check_choice(format, FORMATS, "the format")
        size = (
            check_integer(width, "the width", 1, MAX_SIDE),
            check_integer(height, "the height", 1, MAX_SIDE),
        )
        self._buffers, locations = locate_planes(format, *size, planes)
        self._layout = Layout(format, *size, *_check_colours(matrix, range), locations)
        # Every `jit` call hashes the tags, which is faster for integers than for a Fraction.
        self._tags = (
            check_integer(primaries, "primaries", 0, 255),
            check_integer(transfer, "transfer", 0, 255),
            (1, 1) if pixel_aspect == 1 else check_aspect(pixel_aspect).as_integer_ratio(),
        )
        self.time = time

    @classmethod
    def from_array(cls, array: Any, format: str | None = None, **options: Any) -> Frame:
        """Wrap a uint8 array, a tensor, another library's array or a Pillow image as a frame.

        Args:
            array: The pixels. For `"nv12"` and `"yuv420p"` the shape is (H * 3 / 2, W), with the
                chroma after the luma.
            format: The pixel format. By default (H, W, 4) is `"rgba32"`, (H, W, 3) is `"rgb24"` and
                (H, W) is `"gray8"`.
            **options: Passed to `Frame`.

        Example:
            >>> from polytape_media import Frame
            >>> Frame.from_array(np.zeros((48, 64, 3), np.uint8))
            <Frame rgb24 64x48>
        """
        data = to_image(array)
        if data.dtype != pt.uint8:
            raise pt.DTypeError(
                f"a frame's data must be uint8, not {data.dtype}: round it to the range 0 to 255 "
                "and use astype"
            )
        shape = (*data.shape, 1) if data.ndim == 2 else data.shape
        if len(shape) != 3 or (format is None and shape[2] not in _BY_CHANNELS):
            raise pt.ShapeError(
                "a frame's shape must be (H, W) or (H, W, C) with 1, 3 or 4 channels, not "
                f"{data.shape}"
            )
        format = check_choice(
            _BY_CHANNELS[shape[2]] if format is None else format, FORMATS, "the format"
        )
        height, width, channels = shape
        if channels != FORMATS[format][0].channels:
            raise pt.ShapeError(
                f"{format} needs {FORMATS[format][0].channels} channels, but got the shape "
                f"{data.shape}"
            )
        if format not in YUV:
            return cls(format, width, height, [Plane(data)], **options)
        if height % 3 or width % 2:
            raise pt.ShapeError(
                f"{format} in one array must have the shape (H * 3 / 2, W) with even H and W, not "
                f"{data.shape}: pass the planes to Frame instead"
            )
        data = data if isinstance(data, pt.Tensor) else np.ascontiguousarray(data)
        height, planes, offset = height // 3 * 2, [], 0
        for plane_format in FORMATS[format]:
            rows, columns, channels = plane_format.shape(width, height)
            planes.append(Plane(data, columns * channels, offset))
            offset += rows * columns * channels
        return cls(format, width, height, planes, **options)

    @classmethod
    def from_av(cls, frame: Any, *, pixel_aspect: Fraction | float | None = None) -> Frame:
        """Wrap a PyAV frame, keeping its timestamp and colour tags.

        A frame with a display matrix is copied upright. An untagged frame is treated as
        limited-range BT.601. FFmpeg first converts any unsupported format, such as 4:4:4 or 10-bit
        video.

        Args:
            frame: An `av.VideoFrame`.
            pixel_aspect: The stream's `sample_aspect_ratio`, which PyAV's frames do not carry.
        """
        import_extra("av", "media", name="PyAV")
        from polytape_media import _av

        return _av.from_av(frame, check_aspect(pixel_aspect or 1))

    def to_av(self) -> Any:
        """Return a copy as a PyAV frame, with the timestamp and colour tags."""
        import_extra("av", "media", name="PyAV")
        from polytape_media import _av

        return _av.to_av(self)

    @property
    def format(self) -> str:
        """The pixel format, such as "rgb24" or "nv12"."""
        return self._layout.format

    @property
    def width(self) -> int:
        """The width in pixels."""
        return self._layout.width

    @property
    def height(self) -> int:
        """The height in pixels."""
        return self._layout.height

    @property
    def matrix(self) -> str:
        """The YCbCr matrix, such as "bt709"."""
        return self._layout.matrix

    @property
    def range(self) -> str:
        """The range: "full" if black is 0 and white is 255, or "limited" for 16 and 235."""
        return self._layout.range

    @property
    def primaries(self) -> int:
        """The ITU-T H.273 code point of the colour primaries, where 2 means unspecified."""
        return self._tags[0]

    @property
    def transfer(self) -> int:
        """The ITU-T H.273 code point of the transfer function, where 2 means unspecified."""
        return self._tags[1]

    @property
    def pixel_aspect(self) -> Fraction:
        """The sample aspect ratio, which is 1 unless the video is anamorphic."""
        return Fraction(*self._tags[2])

    @property
    def buffers(self) -> tuple[Data, ...]:
        """The distinct arrays or tensors that hold the planes. A compiled tape takes these."""
        return self._buffers

    @property
    def planes(self) -> list[Plane]:
        """The planes with their strides and offsets, as views of the frame's data."""
        return [Plane(self._buffers[p.buffer], p.stride, p.offset) for p in self._layout.locations]

    def to_rgba(self) -> pt.Tensor:
        """Return a uint8 tensor of shape (H, W, 4). Chroma is upsampled by nearest neighbour."""
        return self._convert_planes("rgba32", self.matrix, self.range)[0]

    def to_rgb(self, dtype: Any = pt.uint8) -> pt.Tensor:
        """Return a tensor of shape (H, W, 3) with values from 0 to 255.

        Args:
            dtype: `pt.uint8`, or `pt.float32` for values that are not rounded.
        """
        if dtype not in (pt.uint8, pt.float32, "uint8", "float32"):
            raise pt.DTypeError(f"to_rgb needs the dtype uint8 or float32, not {dtype!r}")
        if np.dtype(dtype) == pt.uint8:
            return self._convert_planes("rgb24", self.matrix, self.range)[0]
        return fused(_apply, self._buffers)(_pixels.unrounded_rgb, self)

    def to_nv12(self, matrix: str | None = None, range: str | None = None) -> Frame:
        """Convert to NV12. This is short for `convert("nv12", matrix, range)`."""
        return self.convert("nv12", matrix, range)

    def convert(self, format: str, matrix: str | None = None, range: str | None = None) -> Frame:
        """Convert to another pixel format, and return an unpadded frame on the device.

        Chroma is downsampled by averaging each 2x2 block.

        Args:
            format: The new pixel format.
            matrix: The new YCbCr matrix, by default this frame's.
            range: The new range, by default this frame's, or `"full"` for `"gray8"`.
        """
        check_choice(format, FORMATS, "the format")
        range = range or ("full" if format == "gray8" else self.range)
        colours = _check_colours(matrix or self.matrix, range)
        planes = [Plane(x) for x in self._convert_planes(format, *colours)]
        tags: dict[str, Any] = {
            "time": self.time,
            "primaries": self.primaries,
            "transfer": self.transfer,
            "pixel_aspect": self.pixel_aspect,
        }
        return Frame(format, self.width, self.height, planes, *colours, **tags)

    def to(self, engine: pt.Engine | None = None) -> Frame:
        """Return a copy of the frame on an engine, by default the current one."""
        engine = engine or pt.current_engine()
        buffers = [pt.asarray(x, device=engine) for x in self._buffers]
        frame = self.tree_unflatten((self._layout, self._tags), buffers)
        frame.time = self.time
        return frame

    def arrays(self) -> list[np.ndarray]:
        """Return a host copy of each plane, with the shape (rows, columns, channels)."""
        return [rows.copy() for rows in self._host_planes()]

    def textures(self) -> list[Texture]:
        """Return each plane as a WebGPU `unorm` texture. 24-bit formats become RGBA."""
        from polytape_webgpu import Texture  # Importing this loads wgpu.

        if self.format in ("rgb24", "bgr24"):
            return [self.to_texture()]
        engine, planes = engine_of(self._buffers), list[Data]()
        for location in self._layout.locations:
            data = self._buffers[location.buffer]
            if isinstance(data, pt.Tensor):
                planes.append(fused(_pixels.plane, [data])(data, location))
            else:
                planes.append(
                    rows_of(
                        data, offset=location.offset, stride=location.stride, shape=location.shape
                    )
                )
        format = "bgra8unorm" if self.format == "bgra32" else None
        return [Texture.from_array(x, format, device=engine) for x in planes]

    def to_texture(self) -> Texture:
        """Return the image as one `rgba8unorm` WebGPU texture, as binding the frame does."""
        from polytape_webgpu import Texture  # Importing this loads wgpu.

        return Texture.from_array(self.to_rgba())

    def tree_flatten(self) -> tuple[Sequence[Data], object]:
        """Split the frame for `pt.jit` into its buffers and static metadata, without `time`."""
        return self._buffers, (self._layout, self._tags)

    @classmethod
    def tree_unflatten(cls, fixed: Any, buffers: Sequence[Data]) -> Frame:
        """Rebuild a frame from the metadata of `tree_flatten` and new buffers, without `time`."""
        frame = object.__new__(cls)
        (frame._layout, frame._tags), frame._buffers, frame.time = fixed, tuple(buffers), None
        return frame

    def __repr__(self) -> str:
        colours = f", {self.matrix} {self.range}" if self.format in YUV else ""
        time = "" if self.time is None else f", at {float(self.time):.3f} s"
        return f"<Frame {self.format} {self.width}x{self.height}{colours}{time}>"

    def _convert_planes(self, format: str, matrix: str, range: str) -> list[pt.Tensor]:
        return fused(_apply, self._buffers)(_pixels.convert_planes, self, format, matrix, range)

    def _host_planes(self) -> list[np.ndarray]:
        buffers = [np.asarray(x).reshape(-1) for x in self._buffers]
        return [
            rows_of(buffers[buffer], offset=offset, stride=stride, shape=shape)
            for buffer, offset, stride, shape in self._layout.locations
        ]


def _apply(function: Callable[..., Any], frame: Frame, *arguments: Any) -> Any:
    """Pass the layout inside a frame, since `jit` would flatten a bare tuple on every call."""
    return function(frame._buffers, frame._layout, *arguments)


def _check_colours(matrix: str, range: str) -> tuple[str, str]:
    return check_choice(matrix, MATRICES, "the matrix"), check_choice(range, RANGES, "the range")
