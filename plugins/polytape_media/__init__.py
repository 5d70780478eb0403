"""Video frames, image preprocessing, and readers and writers for video and audio files.

Frames and image functions work on every backend. Files and PyAV interop need the `media` extra.
"""

from functools import partial
from typing import TYPE_CHECKING

from polytape.plugin import import_extra, lazy_exports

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
else:
    _import_av = partial(import_extra, "av", "media", name="PyAV")
    __getattr__, __dir__ = lazy_exports(
        __name__,
        "_images",
        names={
            "_audio": ["Audio", "AudioReader", "AudioWriter"],
            "_errors": ["MediaError"],
            "_frame": ["Frame"],
            "_planes": ["Plane"],
            "_shared": ["SharedFrame"],
            "_video": ["VideoReader", "VideoWriter"],
        },
        requires={"_audio": _import_av, "_video": _import_av},
    )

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
