"""Converts a profile to the Trace Event Format, whose times are in microseconds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polytape._profiling.records import KernelTime
from polytape._profiling.text import parts_of

_PROLOGUE, _LAUNCHES, _HOST, _FLOORS = _TRACKS = ("prologue", "launches", "host", "floors")


def trace_events(device: str, records: Sequence[KernelTime]) -> list[dict[str, Any]]:
    """Lay the launches end to end, each with its roofline time on a track below it."""
    events: list[dict[str, Any]] = []
    now = 0  # In whole nanoseconds, so that rounding never makes two events overlap.

    def add(track: str, name: str, nanoseconds: int | None, **more: object) -> None:
        span = (
            {"ph": "i", "s": "t"} if nanoseconds is None else {"ph": "X", "dur": nanoseconds / 1e3}
        )
        location = {"pid": 1, "tid": _TRACKS.index(track) + 1, "ts": now / 1e3}
        events.append({"name": name, **span, **location, **more})

    for position, record in enumerate(records):
        track = _HOST if record.kind == "host" else _PROLOGUE if record.prologue else _LAUNCHES
        length = None if record.seconds is None else round(record.seconds * 1e9)
        details = record.to_dict() | {
            "position": position,
            "origins": [str(origin) for origin in record.origins],
            "stores": [f"{spec}: {reason}" for spec, reason in record.stores],
        }
        add(track, parts_of(record), length, cat=record.kind, args=details)
        if length and record.floor_seconds and record.bound:
            add(_FLOORS, record.bound, min(round(record.floor_seconds * 1e9), length), cat="floor")
        now += length or 0

    def metadata(kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"name": kind, "ph": "M", "pid": 1, "tid": tid, "args": {"name": name}}

    tids = sorted({event["tid"] for event in events})
    names = [metadata("thread_name", tid, _TRACKS[tid - 1]) for tid in tids]
    return [metadata("process_name", 0, device), *names, *events]
