"""Rewrites a user's WGSL so that wgpu runs it as the standard says. Line numbers are preserved."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from polytape_webgpu._declarations import Declaration, Module, members
from polytape_webgpu.reflection import without_comments

_INDEX = "local_invocation_index"
_ENABLE = re.compile(r"\benable\s([\w\s,]++)(;?)")
_PREFIX = "polytape_"  # Of the identifiers that are added.


def without_subgroups_directive(source: str) -> str:
    """Remove `enable subgroups`. The standard requires it, but naga refuses it."""
    for directive in reversed([*_ENABLE.finditer(without_comments(source))]):
        names = re.findall(r"\w+", directive[1])
        if directive[2] and "subgroups" in names:
            others = ", ".join(name for name in names if name != "subgroups")
            source = _replaced(source, directive.span(), f"enable {others};" if others else "")
    return source


def with_writable(source: str, variables: Iterable[Declaration]) -> str:
    """Redeclare storage buffers as `read_write`."""
    for span in sorted((variable.head for variable in variables), reverse=True):
        source = _replaced(source, span, "var<storage, read_write> ")
    return source


def with_zeroing(source: str, module: Module, entry: Declaration, local: list[Declaration]) -> str:
    """Zero the workgroup memory, which the standard requires and wgpu-native omits."""
    sizes = (f"u32({size})" for size in _arguments(entry.attributes["workgroup_size"]))
    lines = [
        f"fn {_PREFIX}zero({_PREFIX}thread: u32) {{",
        f"let {_PREFIX}threads = {' * '.join(sizes)};",
    ]
    lines += [line for x in local for line in _zeroing(module, x.name, x.type)]
    signature, thread = entry.rest.partition("{")[0], None
    for name, attributes, type in members(signature.rpartition(")")[0]):
        fields = [(f"{name}.{n}", a) for n, a, _ in module.resolve(type).members]
        for field, given in [(name, attributes), *fields]:
            thread = field if given.get("builtin", "").strip(", \t\r\n") == _INDEX else thread
    body, opening = entry.rest_start + len(signature) + 1, entry.rest_start + 1
    call = f"{_PREFIX}zero({thread or _PREFIX + 'index'}); workgroupBarrier();"
    source = _replaced(source, (body, body), call)
    if thread is None:
        source = _replaced(source, (opening, opening), f"@builtin({_INDEX}) {_PREFIX}index: u32,")
    return "\n".join([source, *lines, "}"])


def _zeroing(
    module: Module, target: str, type: str, depth: int = 0, loops: int = 0
) -> Iterator[str]:
    """Yield the statements. Threads share an outermost array, and thread 0 zeroes the rest."""
    type, name, element, length, struct_members = module.resolve(type, depth)
    if struct_members:
        for member in struct_members:
            yield from _zeroing(module, f"{target}.{member.name}", member.type, depth + 1, loops)
    elif name == "array":
        i = f"{_PREFIX}i{loops}"
        start, step = ("0u", "1u") if loops else (f"{_PREFIX}thread", f"{_PREFIX}threads")
        yield f"for (var {i} = {start}; {i} < u32({length}); {i} += {step}) {{"
        yield from _zeroing(module, f"{target}[{i}]", element, depth + 1, loops + 1)
        yield "}"
    else:
        store = f"atomicStore(&{target}, 0);" if name == "atomic" else f"{target} = {type}();"
        yield store if loops else f"if {_PREFIX}thread == 0 {{ {store} }}"


def _arguments(text: str) -> list[str]:
    found, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    return [argument for argument in found if argument.strip()]


def _replaced(source: str, span: tuple[int, int], text: str) -> str:
    return source[: span[0]] + text + "\n" * source.count("\n", *span) + source[span[1] :]
