"""Wraps a WGSL function body in a complete shader, and sets its buffers' access modes."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

import polytape as pt
from polytape_pipeline._errors import ExpressionError, join_names
from polytape_webgpu.reflection import without_comments

_STORAGE = re.compile(r"\bvar\s*<\s*storage\b[^<>]*>(?=\s*(\w+))")
_MAIN = """
@compute @workgroup_size({threads})
fn main(@builtin(global_invocation_id) gid: vec3u, @builtin(num_workgroups) polytape_grid: vec3u) {{
    let index = gid.x + gid.y * polytape_grid.x * {threads}u;
    if {out_of_range} {{ return; }}"""
_ELEMENTS = {"float32": "f32", "int32": "i32", "uint32": "u32"}


class CompleteShader(NamedTuple):
    """A complete shader. `overwrites` means that what it writes depends only on its inputs."""

    source: str
    overwrites: bool = False


def is_body(source: str) -> bool:
    return not re.search(r"@\s*(compute|binding)\b", without_comments(source))


def complete_shader(
    source: str, inputs: int, outputs: int, threads: int, dtype: np.dtype, *, within_input: bool
) -> CompleteShader:
    """Add the bindings and the entry point that a source lacks, keeping its line numbers.

    A body sees `index`, the buffers, and any functions before it. It runs for each element of the
    first output, and with `within_input` only up to the end of the first input.
    """
    code = without_comments(source)
    if re.search(r"@\s*binding\b", code):
        return CompleteShader(source)
    element = _ELEMENTS.get(dtype.name)
    if element is None:
        raise pt.DTypeError(
            f"a shader without @binding must output one of {join_names(_ELEMENTS)}, not {dtype}"
        )
    buffers = [f"input_{k}: array<f32>" for k in range(inputs)]
    buffers += [f"output_{k}: array<{element}>" for k in range(outputs)]
    bindings = "".join(
        f"\n@group(0) @binding({slot}) var<storage, read_write> {buffer};"
        for slot, buffer in enumerate(buffers)
    )
    if not is_body(source):
        return CompleteShader(source + bindings)
    start = _after_functions(code)
    bounds = ["output_0", "input_0"] if within_input else ["output_0"]
    out_of_range = " || ".join(f"index >= arrayLength(&{name})" for name in bounds)
    helpers, body, main = (
        source[:start],
        source[start:],
        _MAIN.format(threads=threads, out_of_range=out_of_range),
    )
    if not code[start:].strip():
        raise ExpressionError("the shader has no body: add statements, or a @compute entry point")
    if not re.search(r"\breturn\b\s*[^;\s]", code[start:]):
        return CompleteShader(f"{helpers}{' '.join(main.splitlines())} {{ {body}\n}} }}{bindings}")
    values = "".join(f"input{k}: f32, " for k in range(inputs))
    read = "".join(
        f"select(0.0, input_{k}[index], index < arrayLength(&input_{k})), "
        for k in (*range(inputs), 0)
    )
    stores = "".join(
        f"\n    if index < arrayLength(&output_{k}) {{ "
        f"output_{k}[index] = polytape_element({read}index, {k}u); }}"
        for k in range(outputs)
    )
    head = f"fn polytape_element({values}input_val: f32, index: u32, outputIndex: u32)"
    text = f"{helpers}{head} -> {element} {{ {{ {body}\n}} }}{main}{stores}\n}}{bindings}"
    return CompleteShader(text, overwrites=not re.search(r"\boutput_\d", code))


def with_access(source: str, read_only: Collection[str] = ()) -> str:
    """Make all storage buffers writable, except for the variables in `read_only`."""
    pieces, end = [], 0
    for found in _STORAGE.finditer(without_comments(source)):
        access = "read" if found[1] in read_only else "read_write"
        pieces += [source[end : found.start()], f"var<storage, {access}>"]
        end = found.end()
    return "".join([*pieces, source[end:]])


def _after_functions(code: str) -> int:
    end = 0
    while re.compile(r"\s*fn\s").match(code, end):
        depth = 0
        for brace in re.compile(r"[{}]").finditer(code, end):
            depth += 1 if brace[0] == "{" else -1
            if depth <= 0:
                end = brace.end()
                break
        else:
            break
    return end
