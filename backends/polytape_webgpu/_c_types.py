"""Speeds up cffi's parsing of the C types that wgpu names, such as `WGPUBufferDescriptor *`.

cffi declares all of the header's typedefs again for each such type. That takes 20 ms, and a process
names more than forty types before its first kernel has run.
"""

from __future__ import annotations

import re
from typing import Any

from wgpu.backends.wgpu_native._ffi import ffi


def declare_only_named_typedefs() -> None:
    ffi._parser._parse = _parse


def _parse(source: str) -> Any:
    parser, declared = type(ffi._parser)(), ffi._parser._declarations
    keys = (f"typedef {name}" for name in re.findall(r"\w+", source))
    parser._declarations = {key: declared[key] for key in keys if key in declared}
    return parser._parse(source)
