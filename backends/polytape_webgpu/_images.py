"""The driver's side of a texture, which is handed on to the next texture of its size.

A loop over frames thus makes no views and no bind groups, which cost time.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import wgpu

import polytape as pt
from polytape_webgpu import _errors

_USAGE = wgpu.TextureUsage
_SPARES, _SPARE_BYTES = 8, 32 << 20  # A frame of 4K in RGBA fits.


class Image:
    """`options` are a texture's size, dimension and format."""

    def __init__(self, gpu: Any, options: dict[str, Any]) -> None:
        self.options = options
        self._views: dict[str, Any] = {}
        usage = _USAGE.TEXTURE_BINDING | _USAGE.COPY_SRC | _USAGE.COPY_DST
        try:
            self.texture = gpu.create_texture(usage=usage | _USAGE.STORAGE_BINDING, **options)
        except wgpu.GPUValidationError as error:  # Shaders cannot write every format.
            _errors.raise_if_of_the_device(error)
            self.texture = gpu.create_texture(usage=usage, **options)

    def view(self, dimension: str) -> Any:
        if dimension not in self._views:
            self._views[dimension] = self.texture.create_view(dimension=dimension)
        return self._views[dimension]


class Spares:
    """The images that an engine's last textures left, with what they held."""

    def __init__(self) -> None:
        self._images: deque[Image] = deque(maxlen=_SPARES)

    @classmethod
    def of(cls, engine: pt.Engine) -> Spares:
        return engine.cached(__name__, cls)

    def take(self, options: dict[str, Any]) -> Image | None:
        """Call it under the engine's lock."""
        for image in reversed(list(self._images)):
            if image.options == options:
                with contextlib.suppress(ValueError):  # A finalizer has just pushed it out.
                    self._images.remove(image)
                return image
        return None

    def keep_after(self, owner: object, image: Image, nbytes: int) -> Callable[[], bool | None]:
        """Keep it once its owner is garbage, or the result is called, which says if it was kept."""
        return weakref.finalize(owner, _keep, weakref.ref(self._images), image, nbytes)


def _keep(spares: weakref.ref[deque[Image]], image: Image, nbytes: int) -> bool:
    """A finalizer can run at any moment, so all that it does is append."""
    if nbytes > _SPARE_BYTES or (images := spares()) is None:
        return False
    images.append(image)
    return True
