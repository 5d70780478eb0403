"""Textures and samplers for users' WGSL shaders."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import wgpu

import polytape as pt
from polytape.raw import Resource
from polytape_webgpu._images import Image, Spares

_ROW_BYTES = 256  # The row alignment in a copy between a buffer and a texture.
_CHANNELS = {"r": 1, "rg": 2, "rgba": 4}
_ELEMENTS = {
    **{"8unorm": "u1", "8snorm": "i1", "16float": "f2", "32float": "f4"},
    **{
        f"{8 * size}{sign}int": f"{kind}{size}" for sign, kind in ("uu", "si") for size in (1, 2, 4)
    },
}
# Each format's dtype and channels.
FORMATS = {
    **{c + e: (np.dtype(t), n) for e, t in _ELEMENTS.items() for c, n in _CHANNELS.items()},
    **dict.fromkeys(("bgra8unorm", "rgba8unorm-srgb", "bgra8unorm-srgb"), (np.dtype("u1"), 4)),
}
_SAMPLE_TYPES = {"f32": "float", "u32": "uint", "i32": "sint"}
_ACCESS = {"write": "write-only", "read": "read-only", "read_write": "read-write"}
_VIEWS = {"1d": "1d", "2d": "2d", "2d-array": "2d", "cube": "2d", "cube-array": "2d", "3d": "3d"}


class Texture(Resource):
    """A WebGPU texture, initially filled with zeros.

    The formats are WebGPU's `r`, `rg` and `rgba` formats of 8 bits, their integer and float formats
    of 16 and 32 bits, `bgra8unorm`, and the two sRGB formats. Mipmaps, depth textures and
    `texture_external` are not supported.

    The memory of the last eight freed textures of up to 32 MiB is reused for new ones of the same
    size and format, until `Engine.clear_caches`, so a loop can create one for each frame. If there
    is no room, the engine clears its caches and retries before it raises `OutOfMemoryError`.

    Args:
        width: The width in texels.
        height: The height in texels.
        format: A WebGPU format name, such as `"rgba8unorm"` or `"r32float"`.
        depth: The number of slices of a 3D texture, or of layers of a 2D one.
        dimension: `"1d"`, `"2d"` or `"3d"`.
        device: A `webgpu` engine. The default is the current engine.

    Attributes:
        shape: The shape of its data: (height, width, channels), preceded by `depth` if it is given.
        dtype: The dtype of its data.
    """

    kind, backend = "texture", "webgpu"

    def __init__(
        self,
        width: int,
        height: int,
        format: str = "rgba8unorm",
        *,
        depth: int | None = None,
        dimension: str = "2d",
        device: pt.Engine | None = None,
    ) -> None:
        is_reused = self._open(width, height, format, depth, dimension, device)
        # wgpu clears a new image itself, but in a command buffer whose loss cannot be detected.
        if is_reused or self.driver.may_drop_work:
            self.write(pt.zeros(self.shape, dtype=self.dtype, device=self.device))

    def _open(
        self,
        width: int,
        height: int,
        format: str,
        depth: int | None,
        dimension: str,
        device: pt.Engine | None,
    ) -> bool:
        """Acquire an image, and return whether it still holds an earlier texture's data."""
        super().__init__(device)
        if format not in FORMATS:
            raise pt.ArgumentError(
                f"no format is called {format!r}; there are: {', '.join(FORMATS)}"
            )
        if dimension not in _VIEWS.values():
            raise pt.ArgumentError(f"the dimension is '1d', '2d' or '3d', not {dimension!r}")
        self.format, self.dimension, (self.dtype, channels) = format, dimension, FORMATS[format]
        with self.in_use(), self.driver.queued() as gpu:
            self._size = _checked_size(
                (width, height, 1 if depth is None else depth), dimension, gpu
            )
            self.width, self.height = self._size[:2]
            layers = () if depth is None else self._size[2:]
            self.shape = (*layers, self.height, self.width, channels)
            self._filterable = "32float" not in format or "float32-filterable" in gpu.features
            options = {"size": self._size, "dimension": dimension, "format": format}
            spare = Spares.of(self.device).take(options)
            self.handle = spare or self._new_image(gpu, options)
            nbytes = math.prod(self.shape) * self.dtype.itemsize
            self._return_to_pool = Spares.of(self.device).keep_after(self, self.handle, nbytes)
        self.register()
        return spare is not None

    def _new_image(self, gpu: Any, options: dict[str, Any]) -> Image:
        return self.retry_on_oom(lambda: self.driver.with_room(lambda: Image(gpu, options)))

    @classmethod
    def from_array(
        cls,
        data: Any,
        format: str | None = None,
        *,
        dimension: str | None = None,
        device: pt.Engine | None = None,
    ) -> Texture:
        """Create a texture from an array or a tensor.

        Args:
            data: Its shape is (H, W), (H, W, C) or (D, H, W, C), with 1, 2 or 4 channels.
            format: The default follows from the dtype and the channels. Bytes become `unorm`.
            dimension: The default is `"3d"` for data with four axes, and `"2d"` otherwise.
            device: The default is a tensor's own engine, or else the current one.
        """
        data = _as_data(data, FORMATS[format][0] if format in FORMATS else None, device)
        shape = (*data.shape, 1) if data.ndim == 2 else data.shape
        fitting = [name for name, found in FORMATS.items() if found == (data.dtype, *shape[-1:])]
        if len(shape) not in (3, 4) or not (fitting or format):
            raise pt.ShapeError(
                "a texture is made of (H, W), (H, W, C) or (D, H, W, C), with 1, 2 or 4 channels "
                f"of up to 32 bits, not of {data.dtype}{list(data.shape)}"
            )
        texture = cls.__new__(cls)
        texture._open(
            shape[-2],
            shape[-3],
            format or fitting[0],
            depth=shape[0] if len(shape) == 4 else None,
            dimension=dimension or ("3d" if len(shape) == 4 else "2d"),
            device=device or (data.device if isinstance(data, pt.Tensor) else None),
        )
        texture.write(data)
        return texture

    def write(self, data: Any) -> None:
        """Fill it from an array or a tensor of its shape and dtype. A tensor stays on the GPU."""
        data = _as_data(data, self.dtype, self.device)
        if data.dtype != self.dtype:
            raise pt.DTypeError(f"a texture of {self.format} takes {self.dtype}, not {data.dtype}")
        if self.shape not in (data.shape, (*data.shape, 1)):
            raise pt.ShapeError(f"the texture has the shape {self.shape}, and got {data.shape}")
        with self.in_use():
            target = {"texture": self.handle.texture}
            if isinstance(data, pt.Tensor):
                rows = data.detach().reshape(-1, self._row)
                rows = pt.pad(rows, [(0, 0), (0, self._pitch - self._row)])
                source = self._in_buffer(self.window_of(rows))
                self.driver.submit(
                    lambda encoder: encoder.copy_buffer_to_texture(source, target, self._size)
                )
                return
            layout = {
                "bytes_per_row": self._row * self.dtype.itemsize,
                "rows_per_image": self.height,
            }
            with self.driver.queued() as gpu:
                data = np.ascontiguousarray(data)
                self.driver.check_staging(data.nbytes // self._row * self._pitch)
                gpu.queue.write_texture(target, data, layout, self._size)
                self.driver.send_written(data.nbytes)

    def read(self) -> np.ndarray:
        """Return a copy of the data as a NumPy array."""
        return np.ascontiguousarray(self._rows().numpy()[:, : self._row]).reshape(self.shape)

    def tensor(self) -> pt.Tensor:
        """Return a copy of the data as a tensor on the device."""
        return self._rows()[:, : self._row].reshape(self.shape)

    def __repr__(self) -> str:
        return f"<Texture {self.format}{list(self.shape)}{', freed' if self.freed else ''}>"

    @property
    def _row(self) -> int:
        return self.width * self.shape[-1]

    @property
    def _pitch(self) -> int:
        return self._row + -self._row % (_ROW_BYTES // self.dtype.itemsize)

    def _rows(self) -> pt.Tensor:
        with self.in_use():
            shape = self._size[2] * self.height, self._pitch
            rows = pt.empty(shape, dtype=self.dtype, device=self.device)
            source = {"texture": self.handle.texture}
            target = self._in_buffer(self.window_of(rows, write=True))
            self.driver.submit(
                lambda encoder: encoder.copy_texture_to_buffer(source, target, self._size)
            )
        return rows

    def _in_buffer(self, window: Any) -> dict[str, Any]:
        rows = {"bytes_per_row": self._pitch * self.dtype.itemsize, "rows_per_image": self.height}
        return {"buffer": window.buffer, "offset": window.offset, **rows}

    def _resource(self, layout: dict[str, Any]) -> Any:
        (entry,) = layout.values()
        return self.handle.view(entry["view_dimension"])

    def on_free(self) -> None:
        image, self.handle = self.handle, None
        if not self._return_to_pool():
            self.driver.free(image.texture)  # Submitting work on it later aborts the process.


class Sampler(Resource):
    """Says how a shader samples a texture between its texels and beyond its edges.

    Args:
        filter: `"linear"` or `"nearest"`.
        address: `"clamp-to-edge"`, `"repeat"` or `"mirror-repeat"`.
        device: A `webgpu` engine. The default is the current engine.
    """

    kind, backend = "sampler", "webgpu"

    def __init__(
        self,
        filter: str = "linear",
        address: str = "clamp-to-edge",
        *,
        device: pt.Engine | None = None,
    ) -> None:
        super().__init__(device)
        for given, choices in ((filter, wgpu.FilterMode), (address, wgpu.AddressMode)):
            if given not in list(choices):
                raise pt.ArgumentError(f"{given!r} is not one of: {', '.join(choices)}")
        modes = {f"address_mode_{axis}": address for axis in "uvw"}
        with self.in_use(), self.driver.queued() as gpu:
            self.handle = self.device.cached(
                (Sampler, filter, address),
                lambda: gpu.create_sampler(mag_filter=filter, min_filter=filter, **modes),
            )
        self.register()

    def _resource(self, layout: dict[str, Any]) -> Any:
        return self.handle


def _as_data(data: Any, dtype: np.dtype | None, device: pt.Engine | None) -> pt.Tensor | np.ndarray:
    """Return a tensor or an array. Only a list or a tuple is converted to `dtype`."""
    if isinstance(data, list | tuple):
        return pt.asarray(data, dtype=dtype, device=device)
    if isinstance(data, pt.Tensor):
        return data
    array = np.asarray(data)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _checked_size(given: tuple[int, int, int], dimension: str, gpu: Any) -> tuple[int, ...]:
    try:
        size = tuple(map(operator.index, given))
    except TypeError:
        raise pt.DTypeError(f"a texture's sizes are integers, not {given}") from None
    most, layers = (
        gpu.limits[f"max-texture-dimension-{dimension}"],
        gpu.limits["max-texture-array-layers"],
    )
    limits = {"1d": (most, 1, 1), "2d": (most, most, layers), "3d": (most,) * 3}[dimension]
    if not all(1 <= n <= limit for n, limit in zip(size, limits, strict=True)):
        raise pt.ShapeError(
            f"a {dimension} texture's width, height and depth are from 1 to {limits}, not {size}"
        )
    return size


def binding(name: str, type: str) -> tuple[dict[str, Any], Callable[[Any], Resource]]:
    """Return the layout entry for a variable's WGSL type, and a function that checks a value."""
    base, _, inner = type.removesuffix(">").partition("<")
    arguments, is_storage = inner.split(","), base.startswith("texture_storage_")
    view = base.removeprefix("texture_").removeprefix("storage_").replace("_", "-")
    if type == "sampler":
        return {"sampler": {"type": "filtering"}}, lambda value: _sampler(name, value)
    if view not in _VIEWS or (is_storage and len(arguments) < 2):
        raise pt.CompileError(f"{name} is a {type}, and only colour textures can be bound")
    if is_storage:
        entry = {"format": arguments[0], "access": _ACCESS.get(arguments[1], arguments[1])}
    else:
        entry = {"sample_type": _SAMPLE_TYPES.get(arguments[0], "float")}

    def check(value: Any) -> Texture:
        texture = value.to_texture() if hasattr(value, "to_texture") and not is_storage else value
        if not isinstance(texture, Texture):
            raise pt.DTypeError(
                f"{name!r} takes a Texture, not {value.__class__.__name__}: see Texture.from_array"
            )
        sampled = texture.format[-4:] if texture.format.endswith("int") else "float"
        fits = texture.format == entry["format"] if is_storage else sampled == entry["sample_type"]
        if not fits or texture.dimension != _VIEWS[view]:
            raise pt.DTypeError(
                f"{name!r} is a {type}, and got a {texture.dimension} texture of {texture.format}"
            )
        return texture

    return {"storage_texture" if is_storage else "texture": entry | {"view_dimension": view}}, check


def _sampler(name: str, value: Any) -> Sampler:
    if not isinstance(value, Sampler):
        raise pt.DTypeError(f"{name!r} takes a Sampler, not {type(value).__name__}")
    return value


def unfiltered(layout: dict[str, Any], is_unfilterable: bool) -> dict[str, Any]:
    """Adjust a layout entry for a shader that reads a texture which the device cannot filter."""
    if is_unfilterable and "texture" in layout:
        return {"texture": layout["texture"] | {"sample_type": "unfilterable-float"}}
    return {"sampler": {"type": "non-filtering"}} if "sampler" in layout else layout
