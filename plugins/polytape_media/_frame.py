"""A video frame: planes of bytes, and what they mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

import polytape as pt
from polytape_media import _needing_av, _pixels
from polytape_media._colour import MATRICES, RANGES
from polytape_media._errors import checked_aspect, choice, whole
from polytape_media._fused import engine_of, fused
from polytape_media._ops import rows_of
from polytape_media._pixels import Layout
from polytape_media._planes import FORMATS, LARGEST, YUV, Data, Plane, image_of, placed

if TYPE_CHECKING:
    from polytape_webgpu import Texture

_BY_CHANNELS = {1: "gray8", 3: "rgb24", 4: "rgba32"}
_UNSPECIFIED = 2


class Frame:
    """A frame refers to its planes' data, on the host or on a device, and reads it at each use.

    `matrix` and `range` say how luma and chroma give colours. `time` is in seconds. `primaries`
    and `transfer` are code points of ITU-T H.273, which are only passed on. `pixel_aspect` is the
    sample aspect ratio: a pixel's width over its height, as it is shown.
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
        choice(format, FORMATS, "the format")
        size = whole(width, "the width", 1, LARGEST), whole(height, "the height", 1, LARGEST)
        self._buffers, places = placed(format, *size, planes)
        self._layout = Layout(format, *size, *_checked_colours(matrix, range), places)
        # Every `jit` call hashes the tags, which is faster for integers than for a Fraction.
        self._tags = (
            whole(primaries, "primaries", 0, 255),
            whole(transfer, "transfer", 0, 255),
            (1, 1) if pixel_aspect == 1 else checked_aspect(pixel_aspect).as_integer_ratio(),
        )
        self.time = time

    @classmethod
    def from_array(cls, array: Any, format: str | None = None, **options: Any) -> Frame:
        """A frame over a uint8 array or tensor, which may be another library's.

        (H, W, 4) is rgba32, (H, W, 3) rgb24 and (H, W) gray8, unless a format is given. For nv12
        and yuv420p it is (H * 3 / 2, W), with the chroma behind the luma. Options are `Frame`'s.
        """
        if (data := image_of(array)).dtype != pt.uint8:
            raise pt.DTypeError(
                f"a frame is made of uint8, not {data.dtype}: round it to 0 to 255, and use astype"
            )
        shape = (*data.shape, 1) if data.ndim == 2 else data.shape
        if len(shape) != 3 or (format is None and shape[2] not in _BY_CHANNELS):
            raise pt.ShapeError(f"a frame is made of (H, W) or (H, W, 1, 3 or 4), not {data.shape}")
        format = choice(_BY_CHANNELS[shape[2]] if format is None else format, FORMATS, "the format")
        height, width, channels = shape
        if channels != FORMATS[format][0].channels:
            raise pt.ShapeError(
                f"{format} has {FORMATS[format][0].channels} channels, not {data.shape}"
            )
        if format not in YUV:
            return cls(format, width, height, [Plane(data)], **options)
        if height % 3 or width % 2:
            raise pt.ShapeError(
                f"{format} in one array is (H * 3 / 2, W) with even H and W, not {data.shape}: "
                "give Frame the planes"
            )
        data = data if isinstance(data, pt.Tensor) else np.ascontiguousarray(data)
        height, planes, offset = height // 3 * 2, [], 0
        for kind in FORMATS[format]:
            rows, columns, channels = kind.shape(width, height)
            planes.append(Plane(data, columns * channels, offset))
            offset += rows * columns * channels
        return cls(format, width, height, planes, **options)

    @classmethod
    def from_av(cls, frame: Any, *, pixel_aspect: Fraction | float | None = None) -> Frame:
        """A frame over a PyAV frame's planes, or an upright copy, with its time and colour tags.

        PyAV's frames have no pixel aspect: give the stream's `sample_aspect_ratio`.
        """
        return _needing_av("_av").from_av(frame, checked_aspect(pixel_aspect or 1))

    def to_av(self) -> Any:
        """A copy as a PyAV frame."""
        return _needing_av("_av").to_av(self)

    @property
    def format(self) -> str:
        """The pixel format, such as "rgb24" or "nv12"."""
        return self._layout.format

    @property
    def width(self) -> int:
        """In pixels."""
        return self._layout.width

    @property
    def height(self) -> int:
        """In pixels."""
        return self._layout.height

    @property
    def matrix(self) -> str:
        """What mixes luma and chroma into colours, such as "bt709"."""
        return self._layout.matrix

    @property
    def range(self) -> str:
        """It is "full" if black is 0 and white 255, or "limited" if they are 16 and 235."""
        return self._layout.range

    @property
    def primaries(self) -> int:
        """The colour primaries' code point in ITU-T H.273. 2 leaves them unspecified."""
        return self._tags[0]

    @property
    def transfer(self) -> int:
        """The transfer function's code point in ITU-T H.273. 2 leaves it unspecified."""
        return self._tags[1]

    @property
    def pixel_aspect(self) -> Fraction:
        """A pixel's width over its height, as it is shown. It is 1 unless video is anamorphic."""
        return Fraction(*self._tags[2])

    @property
    def buffers(self) -> tuple[Data, ...]:
        """The distinct arrays or tensors that the planes lie in. A tape takes these."""
        return self._buffers

    @property
    def planes(self) -> list[Plane]:
        """Each plane with its stride and offset, over the frame's own data."""
        return [Plane(self._buffers[p.buffer], p.stride, p.offset) for p in self._layout.places]

    def to_rgba(self) -> pt.Tensor:
        """uint8 of (H, W, 4). Each pixel takes the chroma of its 2 by 2 block."""
        return self._converted("rgba32", self.matrix, self.range)[0]

    def to_rgb(self, dtype: Any = pt.uint8) -> pt.Tensor:
        """(H, W, 3) from 0 to 255: uint8, or float32 that is not rounded."""
        if dtype not in (pt.uint8, pt.float32, "uint8", "float32"):
            raise pt.DTypeError(f"to_rgb gives uint8 or float32, not {dtype!r}")
        if np.dtype(dtype) == pt.uint8:
            return self._converted("rgb24", self.matrix, self.range)[0]
        return fused(_apply, self._buffers)(_pixels.unrounded_rgb, self)

    def to_nv12(self, matrix: str | None = None, range: str | None = None) -> Frame:
        """`convert("nv12", ...)`."""
        return self.convert("nv12", matrix, range)

    def convert(self, format: str, matrix: str | None = None, range: str | None = None) -> Frame:
        """A frame on the device, with no padding. Chroma is the mean of each 2 by 2 block.

        It keeps this frame's matrix and range unless others are given, but gray8 has the full one.
        """
        choice(format, FORMATS, "the format")
        range = range or ("full" if format == "gray8" else self.range)
        colours = _checked_colours(matrix or self.matrix, range)
        planes = [Plane(x) for x in self._converted(format, *colours)]
        tags: dict[str, Any] = {
            "time": self.time,
            "primaries": self.primaries,
            "transfer": self.transfer,
            "pixel_aspect": self.pixel_aspect,
        }
        return Frame(format, self.width, self.height, planes, *colours, **tags)

    def to(self, engine: pt.Engine | None = None) -> Frame:
        """A frame over a copy of the data, on an engine or else the current one."""
        engine = engine or pt.current_engine()
        buffers = [pt.asarray(x, device=engine) for x in self._buffers]
        frame = self.tree_unflatten((self._layout, self._tags), buffers)
        frame.time = self.time
        return frame

    def arrays(self) -> list[np.ndarray]:
        """A copy of each plane on the host, as (rows, columns, channels)."""
        return [rows.copy() for rows in self._host_planes()]

    def textures(self) -> list[Texture]:
        """For WebGPU: each plane as a texture of `unorm` bytes. 24 bits become RGBA."""
        from polytape_webgpu import Texture  # It loads wgpu.

        if self.format in ("rgb24", "bgr24"):
            return [self.to_texture()]
        engine, planes = engine_of(self._buffers), list[Data]()
        for place in self._layout.places:
            data = self._buffers[place.buffer]
            if isinstance(data, pt.Tensor):
                planes.append(fused(_pixels.plane, [data])(data, place))
            else:
                planes.append(
                    rows_of(data, offset=place.offset, stride=place.stride, shape=place.shape)
                )
        format = "bgra8unorm" if self.format == "bgra32" else None
        return [Texture.from_array(x, format, device=engine) for x in planes]

    def to_texture(self) -> Texture:
        """For WebGPU: the colours as one texture of rgba8unorm. To bind a frame binds this."""
        from polytape_webgpu import Texture  # It loads wgpu.

        return Texture.from_array(self.to_rgba())

    def tree_flatten(self) -> tuple[Sequence[Data], object]:
        """For `jit`: the data is a run-time input. All else but the time selects a recording."""
        return self._buffers, (self._layout, self._tags)

    @classmethod
    def tree_unflatten(cls, fixed: Any, buffers: Sequence[Data]) -> Frame:
        """For `jit`: the frame that `tree_flatten` took apart, over other data and with no time."""
        frame = object.__new__(cls)
        (frame._layout, frame._tags), frame._buffers, frame.time = fixed, tuple(buffers), None
        return frame

    def __repr__(self) -> str:
        colours = f", {self.matrix} {self.range}" * (self.format in YUV)
        time = "" if self.time is None else f", at {float(self.time):.3f} s"
        return f"<Frame {self.format} {self.width}x{self.height}{colours}{time}>"

    def _converted(self, format: str, matrix: str, range: str) -> list[pt.Tensor]:
        return fused(_apply, self._buffers)(_pixels.converted, self, format, matrix, range)

    def _host_planes(self) -> list[np.ndarray]:
        buffers = [np.asarray(x).reshape(-1) for x in self._buffers]
        return [
            rows_of(buffers[buffer], offset=offset, stride=stride, shape=shape)
            for buffer, offset, stride, shape in self._layout.places
        ]


def _apply(function: Callable[..., Any], frame: Frame, *arguments: Any) -> Any:
    """`jit` takes a frame's layout whole, where it would take the bare tuple apart at each call."""
    return function(frame._buffers, frame._layout, *arguments)


def _checked_colours(matrix: str, range: str) -> tuple[str, str]:
    return choice(matrix, MATRICES, "the matrix"), choice(range, RANGES, "the range")
