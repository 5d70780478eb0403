"""The plugin hooks. Every program loads this module, so it imports little."""

from __future__ import annotations

from polytape.op import Op
from polytape.plugin import hookimpl
from polytape_media._ops import mix_colours, resample, strided_rows

POLYTAPE_API = 1


@hookimpl
def polytape_ops() -> list[Op]:
    return [mix_colours, resample, strided_rows]
