"""Finds the line of user code that issued an op."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from types import FrameType

from polytape._tape.origin import Origin, sanitize

# Decorators such as `no_grad` put a contextlib frame between two frames of the core.
_SKIPPED = (__file__.rsplit(os.sep, 2)[0] + os.sep, contextlib.__file__, "<frozen ")


def caller() -> Origin | None:
    """Return the location of the innermost stack frame outside the core."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_SKIPPED):
            return _origin(code.co_filename, frame.f_lineno or 0, code.co_qualname)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _origin(path: str, line: int, function: str) -> Origin:
    file = path.replace("\\", "/").rpartition("/")[2]
    return Origin(sanitize(file), line, sanitize(function.rpartition("<locals>.")[2]))
