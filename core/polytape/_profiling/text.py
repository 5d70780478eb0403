"""Formats launches and profiles as plain-text tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from polytape._profiling.ceilings import Ceilings
from polytape._profiling.kernels import Kernel
from polytape._profiling.records import KernelTime

_SHOWN = 3  # The most parts, origins and reasons in a row. The records have them all.
_SHOWN_OPS = 8

Row = tuple[Sequence[str], Sequence[Kernel]]


def summary(
    device: str, records: Sequence[KernelTime], ceilings: Ceilings, replay: float | None
) -> str:
    """Return the lines above a profile's table: launch counts, total times and the roofline."""
    run = [record for record in records if not record.prologue]
    host_steps = sum(record.kind == "host" for record in run)
    counts = [_counted(len(run) - host_steps, "launch", "launches")]
    if host_steps:
        counts.append(_counted(host_steps, "host step", "host steps"))
    if len(run) < len(records):
        counts.append(f"{len(records) - len(run)} in the prologue")
    times = [f"{_micro(sum(record.seconds or 0 for record in run))} one by one"]
    if replay is not None:
        times.append(f"{_micro(replay)} as a replay")
    times.append(f"{_micro(sum(record.floor_seconds or 0 for record in run))} at the floor")
    rates = [f"{_giga(ceilings.bytes_per_second)} GB/s"]
    rates += [f"{_giga(x)} GFLOP/s in {name}" for name, x in ceilings.flops_per_second.items()]
    rates.append(f"{_micro(ceilings.launch_seconds)} microseconds for an empty launch")
    return (
        f"{device}: {', '.join(counts)}\n"
        f"A run in microseconds: {', '.join(times)}\n"
        f"Ceilings: {', '.join(rates)}"
    )


def timed_table(records: Sequence[KernelTime], limit: int | None, *, by_time: bool) -> str:
    """Format timed launches. With `by_time`, identical launches share a row, slowest first."""
    identical: dict[object, list[int]] = defaultdict(list)
    for position, record in enumerate(records):
        identical[(record.same_as, record.prologue) if by_time else position].append(position)
    groups = list(identical.values())

    def seconds_of(positions: Sequence[int]) -> float:
        return sum(records[i].seconds or 0 for i in positions if not records[i].prologue)

    if by_time:
        groups.sort(key=seconds_of, reverse=True)
    total, rows = seconds_of(range(len(records))), list[Row]()
    for positions in groups[:limit]:
        first = records[positions[0]]
        share = first.share_of_floor
        at_most = "<" if first.masked else ""  # A mask may save work that the roofline counts.
        figures = (
            str(positions[0]),
            str(len(positions)),
            _micro(first.seconds),
            f"{seconds_of(positions) / total:.1%}" if seconds_of(positions) else "-",
            _micro(first.floor_seconds),
            "-" if share is None else f"{at_most}{share:.0%}",
            first.bound or "-",
        )
        rows.append((figures, [records[i] for i in positions]))
    lines = [_table(("launch", "count", "each", "of run", "floor", "of floor", "bound"), rows)]
    if rest := [i for positions in groups[len(rows) :] for i in positions]:
        lines.append(f"and {len(rest)} more, with {_micro(seconds_of(rest))} microseconds")
    return "\n".join(lines)


def plain_table(kernels: Sequence[Kernel]) -> str:
    """Format launches that have not been timed, in order."""
    rows = [
        ((str(i), f"{x.workgroups:,}", f"{x.bytes:,}", f"{x.flops:,}"), [x])
        for i, x in enumerate(kernels)
    ]
    return _table(("launch", "workgroups", "bytes", "flops"), rows)


def parts_of(kernel: Kernel) -> str:
    counts = Counter(kernel.parts).most_common()
    return _abbreviate([part if n == 1 else f"{n} x {part}" for part, n in counts], "; ")


def _table(columns: Sequence[str], rows: Sequence[Row]) -> str:
    """Lay out rows with the figures on the left, then the launch's name, and details below it."""
    figures = [columns, *(cells for cells, _ in rows)]
    widths = [max(map(len, column)) for column in zip(*figures, strict=True)]

    def line(cells: Sequence[str], words: str) -> str:
        return "  ".join([*map(str.rjust, cells, widths), words])

    lines = [line(columns, "parts")]
    for cells, kernels in rows:
        first = kernels[0]
        marks = "[prologue] " if first.prologue else ""
        if first.kind == "host":
            marks += "[host] "
        lines.append(line(cells, marks + parts_of(first)))
        lines += [" " * (widths[0] + 2) + detail for detail in _details(kernels)]
    return "\n".join(lines)


def _details(kernels: Sequence[Kernel]) -> list[str]:
    ranked = sorted((i, n) for n, x in enumerate(kernels) for i in range(len(x.origins)))
    origins = list(dict.fromkeys(str(kernels[n].origins[i]) for i, n in ranked))
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    stores = (store for kernel in kernels for store in kernel.stores)
    for spec, reason in sorted(stores, key=lambda store: -store.spec.nbytes):
        by_reason[reason][str(spec)] = None
    lines = [
        f"stores {_abbreviate(list(specs), ', ')}: {reason}" for reason, specs in by_reason.items()
    ]
    if len(lines) > _SHOWN + 1:
        lines[_SHOWN:] = [f"and more, for {len(lines) - _SHOWN} other reasons"]
    header = []
    if origins:
        header.append(f"from {_abbreviate(origins, '; ')}")
    if len(kernels[0].ops) > 1:
        header.append(f"fuses {_abbreviate(kernels[0].ops, ', ', _SHOWN_OPS)}")
    return header + lines


def _abbreviate(items: Sequence[str], separator: str, shown: int = _SHOWN) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return separator.join(items[:shown]) + more


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


def _micro(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f}"


def _giga(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate / 1e9:,.1f}"
