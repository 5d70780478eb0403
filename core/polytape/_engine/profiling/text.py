"""Launches and profiles as tables of plain text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from polytape._engine.profiling.ceilings import Ceilings
from polytape._engine.profiling.kernels import Kernel
from polytape._engine.profiling.records import KernelTime

_SHOWN = 3  # Of a row's parts, origins and reasons. The records have them all.
_SHOWN_OPS = 8

Row = tuple[Sequence[str], Sequence[Kernel]]


def summary(
    device: str, records: Sequence[KernelTime], ceilings: Ceilings, replay: float | None
) -> str:
    run = [record for record in records if not record.prologue]
    hosted, early = sum(record.kind == "host" for record in run), len(records) - len(run)
    counts = [_counted(len(run) - hosted, "launch", "launches")]
    counts += [_counted(hosted, "host step", "host steps")] * bool(hosted)
    counts += [f"{early} in the prologue"] * bool(early)
    times = [f"{_micro(sum(record.seconds or 0 for record in run))} one by one"]
    times += [f"{_micro(replay)} as a replay"] * (replay is not None)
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
    alike: dict[object, list[int]] = defaultdict(list)
    for position, record in enumerate(records):
        alike[(record.same_as, record.prologue) if by_time else position].append(position)
    sets = list(alike.values())

    def spent(positions: Sequence[int]) -> float:
        return sum(records[i].seconds or 0 for i in positions if not records[i].prologue)

    if by_time:
        sets.sort(key=spent, reverse=True)
    whole, rows = spent(range(len(records))), list[Row]()
    for positions in sets[:limit]:
        first = records[positions[0]]
        share = first.share_of_floor
        figures = (
            str(positions[0]),
            str(len(positions)),
            _micro(first.seconds),
            f"{spent(positions) / whole:.1%}" if spent(positions) else "-",
            _micro(first.floor_seconds),
            "-" if share is None else f"{'<' * first.masked}{share:.0%}",
            first.bound or "-",
        )
        rows.append((figures, [records[i] for i in positions]))
    lines = [_table(("launch", "count", "each", "of run", "floor", "of floor", "bound"), rows)]
    if rest := [i for positions in sets[len(rows) :] for i in positions]:
        lines.append(f"and {len(rest)} more, with {_micro(spent(rest))} microseconds")
    return "\n".join(lines)


def plain_table(kernels: Sequence[Kernel]) -> str:
    """Launches that have not been timed, in order."""
    rows = [
        ((str(i), f"{x.workgroups:,}", f"{x.bytes:,}", f"{x.flops:,}"), [x])
        for i, x in enumerate(kernels)
    ]
    return _table(("launch", "workgroups", "bytes", "flops"), rows)


def parts_of(kernel: Kernel) -> str:
    counts = Counter(kernel.parts).most_common()
    return _few([part if n == 1 else f"{n} x {part}" for part, n in counts], "; ")


def _table(columns: Sequence[str], rows: Sequence[Row]) -> str:
    """Figures on the left; beside them the launch, and under that its details."""
    figures = [columns, *(cells for cells, _ in rows)]
    widths = [max(map(len, column)) for column in zip(*figures, strict=True)]

    def line(cells: Sequence[str], words: str) -> str:
        return "  ".join([*map(str.rjust, cells, widths), words])

    lines = [line(columns, "parts")]
    for cells, kernels in rows:
        first = kernels[0]
        marks = "[prologue] " * first.prologue + "[host] " * (first.kind == "host")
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
    lines = [f"stores {_few(list(specs), ', ')}: {reason}" for reason, specs in by_reason.items()]
    if len(lines) > _SHOWN + 1:
        lines[_SHOWN:] = [f"and more, for {len(lines) - _SHOWN} other reasons"]
    ops = kernels[0].ops
    fused = [f"fuses {_few(ops, ', ', _SHOWN_OPS)}"] * (len(ops) > 1)
    return [f"from {_few(origins, '; ')}"] * bool(origins) + fused + lines


def _few(items: Sequence[str], between: str, shown: int = _SHOWN) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return between.join(items[:shown]) + more


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


def _micro(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f}"


def _giga(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate / 1e9:,.1f}"
