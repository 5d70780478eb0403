"""Video frames, image ops, and video and audio files. `docs/media.md` is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from polytape.plugin import import_extra

if TYPE_CHECKING:
    from polytape_media._audio import Audio, AudioReader, AudioWriter
    from polytape_media._errors import MediaError
    from polytape_media._frame import Frame
    from polytape_media._images import (
        change_layout,
        crop,
        letterbox,
        letterbox_area,
        normalize,
        resize,
    )
    from polytape_media._planes import Plane
    from polytape_media._shared import SharedFrame
    from polytape_media._video import VideoReader, VideoWriter

__all__ = [
    "Audio",
    "AudioReader",
    "AudioWriter",
    "Frame",
    "MediaError",
    "Plane",
    "SharedFrame",
    "VideoReader",
    "VideoWriter",
    "change_layout",
    "crop",
    "letterbox",
    "letterbox_area",
    "normalize",
    "resize",
]
_OF_FILES = {"Audio": "_audio", "Video": "_video"}
_MODULES = {
    "Frame": "_frame",
    "MediaError": "_errors",
    "Plane": "_planes",
    "SharedFrame": "_shared",
}


def _needing_av(module: str) -> Any:
    import_extra("av", "media", name="PyAV")
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> Any:
    """Every program loads this package for its ops, and PyAV only if it has files."""
    if name not in __all__:
        raise AttributeError(f"module 'polytape_media' has no attribute {name!r}")
    if name[:5] in _OF_FILES:
        module = _needing_av(_OF_FILES[name[:5]])
    else:
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, '_images')}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
