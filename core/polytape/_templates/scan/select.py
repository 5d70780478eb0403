"""Chooses the candidates for a scan, and their order."""

from __future__ import annotations

import functools
from typing import Any

from polytape._base.symbolic.sizes import is_static
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate
from polytape._templates.reduce.workgroup import Combine
from polytape._templates.scan.problem import Scan, reduce_then_scan
from polytape._templates.scan.serial import Serial
from polytape._templates.scan.tiled import MAX_STEPS, Tiled

_SERIAL_CHUNKS = (32, 512)
_THREAD_BYTES = 64  # What a thread loads at once.


def scan_candidates(
    body: Graph, spec: DeviceSpec, operator: Combine, identity: Any
) -> list[Candidate]:
    """Return the kernels for a `Scan` by a commutative operator."""
    scan = Scan(body, spec, operator, identity)
    lines = scan.lines.example
    has_many_lines = spec.cpu or lines.count >= 256 * spec.cores
    sizes = sorted(_SERIAL_CHUNKS, reverse=has_many_lines)
    if is_static(scan.lines.length):
        sizes = [min(size, lines.length) for size in sizes]
    serial = [_serial(scan, chunk) for chunk in dict.fromkeys(sizes)]
    if spec.cpu or lines.length <= 2:
        return serial
    is_tiny = lines.length <= min(_SERIAL_CHUNKS) and lines.size <= 256 * spec.cores
    is_coalesced = lines.stride >= 32 and lines.count >= 2048 * spec.cores
    return [*serial, *_tiled(scan)] if is_tiny or is_coalesced else [*_tiled(scan), *serial]


def _serial(scan: Scan, chunk: int) -> Candidate:
    return reduce_then_scan(f"scan-{chunk}", scan, lambda _: Serial(chunk))


def _tiled(scan: Scan) -> list[Candidate]:
    """Return the scan with a workgroup for each tile and, if it differs, for each line."""
    per_thread = _THREAD_BYTES // scan.dtypes[0].itemsize
    tiled = functools.partial(Tiled.of, spec=scan.spec, per_thread=per_thread)
    # The totals are few, so they save launches by taking some more steps.
    split = reduce_then_scan(
        "scan-tiles", scan, lambda lines: tiled(lines, max_steps=1 if lines == scan.lines else 4)
    )
    whole = tiled(scan.lines, max_steps=MAX_STEPS)
    if whole.steps == 1:
        return [split]
    looped = reduce_then_scan("scan-lines", scan, lambda _: whole)
    # One pass moves two thirds of the bytes, if it has enough workgroups to fill the device.
    is_faster = whole.steps <= 4 or whole.line_groups(scan.lines.example) >= 2 * scan.spec.cores
    return [looped, split] if is_faster else [split, looped]
