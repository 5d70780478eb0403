"""Pools the driver's texture objects, so that a new texture can reuse one of the same size.

A loop over frames then creates no views and no bind groups, which are slow to create.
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
_SPARES, _SPARE_BYTES = 8, 32 << 20  # A 4K RGBA frame fits.


class Image:
    """A driver texture and its views. `options` has its size, dimension and format."""

    def __init__(self, gpu: Any, options: dict[str, Any]) -> None:
        self.options = options
        self._views: dict[str, Any] = {}
        usage = _USAGE.TEXTURE_BINDING | _USAGE.COPY_SRC | _USAGE.COPY_DST
        try:
            self.texture = gpu.create_texture(usage=usage | _USAGE.STORAGE_BINDING, **options)
        except wgpu.GPUValidationError as error:  # Shaders cannot write every format.
            _errors.raise_if_device_failed(error)
            self.texture = gpu.create_texture(usage=usage, **options)

    def view(self, dimension: str) -> Any:
        if dimension not in self._views:
            self._views[dimension] = self.texture.create_view(dimension=dimension)
        return self._views[dimension]


class Spares:
    """The images of an engine's recently freed textures. They keep their old contents."""

    def __init__(self) -> None:
        self._images: deque[Image] = deque(maxlen=_SPARES)

    @classmethod
    def of(cls, engine: pt.Engine) -> Spares:
        return engine.cached(__name__, cls)

    def take(self, options: dict[str, Any]) -> Image | None:
        """Remove and return a matching image, if there is one. The engine's lock must be held."""
        for image in reversed(list(self._images)):
            if image.options == options:
                with contextlib.suppress(ValueError):  # A finalizer has just evicted it.
                    self._images.remove(image)
                return image
        return None

    def keep_after(self, owner: object, image: Image, nbytes: int) -> Callable[[], bool | None]:
        """Pool the image once its owner is collected or the returned function is called.

        That function returns whether the image was pooled.
        """
        return weakref.finalize(owner, _keep, weakref.ref(self._images), image, nbytes)


def _keep(spares: weakref.ref[deque[Image]], image: Image, nbytes: int) -> bool:
    """Only append, since a finalizer can run at any moment."""
    if nbytes > _SPARE_BYTES or (images := spares()) is None:
        return False
    images.append(image)
    return True
