"""Runs as Markdown. The first run gives the main tables, and the others add to the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.pool import Result
from benchmarks.results import Run, backend, label
from benchmarks.targets import OTHERS, Target

Row = Sequence[str]

WAYS = {"together": "The three buffers in one `run`", "apart": "A `run` for each"}


def ratios(runs: Sequence[Run]) -> str:
    """Speed as a multiple of the best peer's, with the target in brackets."""
    run = runs[0]

    def cell(name: str, device: str) -> str:
        speed, target = run.speed(name, device), run.target(name, device)
        if speed is None:
            return _figure(run.ours(name, device), "", "")
        if target is None:
            return f"{speed:.2f}"
        return f"{speed:.2f} ({target.bound:g}){'' if target.is_met(speed) else ' **miss**'}"

    def title(name: str) -> str:
        """A peer that failed may have been the best, and then the ratios flatter Polytape."""
        failed = [label(run, peer) for peer in run.peers if "error" in run.peer(name, peer)]
        return f"{name} ({', '.join(failed)} **failed**)" if failed else name

    rows = [[title(name), *(cell(name, d) for d in run.devices)] for name in run.compared()]
    return _table(run, ["", *(label(run, device) for device in run.devices)], rows)


def times(runs: Sequence[Run]) -> str:
    """Microseconds a step, with the best peer's in bold."""
    run = runs[0]

    def row(name: str) -> Row:
        best = run.best_peer(name, run.ours(name, run.devices[0]).get("on_cpu", False))
        cells = [_figure(found, "microseconds", ".0f") for found in _results(run, name)]
        pairs = zip([*run.devices, *run.peers], cells, strict=True)
        return [name, *(f"**{cell}**" if who == best else cell for who, cell in pairs)]

    return _table(run, _contenders(run), map(row, run.workloads))


def first_calls(runs: Sequence[Run]) -> str:
    """Seconds, from a run in which no others were being prepared at the same time."""
    run = next((run for run in runs if run.jobs == 1 and run.devices == runs[0].devices), None)
    if run is None:
        return ""
    rows = [
        [name, *(_figure(found, "first_call_seconds", ".1f") for found in _results(run, name))]
        for name in run.workloads
    ]
    return _table(run, _contenders(run), rows)


def others(runs: Sequence[Run]) -> str:
    """The targets that are not a speed beside a peer's on a GPU. A probe's last run counts."""
    probes = {row[0]: row for run in runs for row in _probe_rows(run)}
    rows = [*probes.values(), *(row for run in runs for row in _workload_rows(run))]
    return _table(runs[0], ["", "Measured", "Target"], rows)


def commands(runs: Sequence[Run]) -> str:
    """Microseconds a step of mlp-train as command buffers, and that over the time under `jit`."""
    for run in runs:
        if any(who.startswith("commands:") for who in run.workloads.get("mlp-train", {})):
            break
    else:
        return ""

    def cell(way: str, device: str) -> str:
        found = run.workloads["mlp-train"].get(f"commands:{way}:{device}", {})
        over = _over(found, run.ours("mlp-train", device), "microseconds")
        return _figure(found, "microseconds", ".0f") + (f" ({over:.2f})" if over else "")

    jit = [_figure(run.ours("mlp-train", device), "microseconds", ".0f") for device in run.devices]
    rows = [[words, *(cell(way, device) for device in run.devices)] for way, words in WAYS.items()]
    return _table(run, ["", *(label(run, d) for d in run.devices)], [["Under `jit`", *jit], *rows])


def versions(runs: Sequence[Run]) -> str:
    """What was measured, and on which host."""
    lines = []
    for run in (run for run in runs if run.workloads):
        found = (x for results in run.workloads.values() for x in results.values())
        lines += [f"- {run.host}:", *sorted({f"  - {x['with']}" for x in found if "with" in x})]
    return "\n".join(lines)


BLOCKS: dict[str, Callable[[Sequence[Run]], str]] = {
    "times": times,
    "ratios": ratios,
    "others": others,
    "first-calls": first_calls,
    "commands": commands,
    "versions": versions,
}


def _probe_rows(run: Run) -> Iterator[Row]:
    device = run.devices[0]
    on = f"on {label(run, device)}"
    # What it is, its unit, the figure and what that is divided by.
    probes = {
        "first-call-cold": (f"First call of mlp-train {on}, empty caches", " s", "seconds", ""),
        "first-call-warm": (f"First call of mlp-train {on}, warm caches", " s", "seconds", ""),
        "import": ("`import polytape`, over `import numpy`", "", "seconds", "numpy_seconds"),
        "eager-op": (f"Host time of one cached eager op {on}", " µs", "microseconds", ""),
        "long-tape": (
            "Recording and passes for a tape ten times as long, over the short one's",
            "",
            "long_seconds",
            "short_seconds",
        ),
    }
    for key, (words, unit, figure, divisor) in probes.items():
        if "error" in (found := run.probes.get(key, {})):
            yield words, "**failed**", ""
        elif found:
            yield _judged(words, found[figure] / found.get(divisor, 1), unit, OTHERS[key], device)


def _workload_rows(run: Run) -> Iterator[Row]:
    for device in run.devices:
        on = f"on {label(run, device)}"
        ours, theirs = run.ours("gpt2-train", device), run.peer("gpt2-train", "torch:compiled")
        if over := _over(ours, theirs, "peak_bytes"):
            words = f"Peak memory of gpt2-train {on}, over PyTorch compiled's"
            sizes = _sizes(ours, theirs, "peak_bytes")
            yield _judged(f"{words} {sizes}", over, "", OTHERS["peak-memory"], device)
        for name in ("mlp-train", "fused-norm"):
            ours = run.ours(name, device)
            eager = run.peer(name, "torch:cpu") or run.peer(name, "torch:eager")
            over = _over(eager, ours, "microseconds")
            if over and ours["on_cpu"] and eager["on_cpu"]:
                words = f"Speed of {name} {on} on a CPU, over PyTorch eager's"
                yield _judged(words, over, "", OTHERS["cpu-speed"], device)
    for format in ("int8", "int4"):
        sizes_rows = []
        for device in run.devices:
            half, ours = (run.ours(f"gpt2-decode{end}", device) for end in ("", f"-{format}"))
            if over := _over(half, ours, "microseconds"):
                words = f"Speed of gpt2-decode in {format} on {label(run, device)}, over float16's"
                yield _judged(words, over, "", OTHERS["quantized-speed"], device)
            if over := _over(ours, half, "weight_bytes"):
                words = f"Its weights' memory, over float16's {_sizes(ours, half, 'weight_bytes')}"
                sizes_rows.append(_judged(words, over, "", OTHERS[f"{format}-memory"], device))
        yield from sizes_rows[:1]


def _judged(words: str, figure: float, unit: str, target: Target, device: str) -> Row:
    if target.backend not in (None, backend(device)):
        return words, f"{figure:.2f}{unit}", ""
    bound = f"at {'most' if target.at_most else 'least'} {target.bound:g}{unit}"
    return words, f"{figure:.2f}{unit}{'' if target.is_met(figure) else ' **miss**'}", bound


def _over(a: Result, b: Result, key: str) -> float | None:
    return a[key] / b[key] if key in a and key in b else None


def _sizes(a: Result, b: Result, key: str) -> str:
    return f"({a[key] / 2**20:.0f} and {b[key] / 2**20:.0f} MiB)"


def _figure(found: Result, key: str, format: str) -> str:
    return "**failed**" if "error" in found else f"{found[key]:{format}}" if key in found else ""


def _contenders(run: Run) -> Row:
    ours = (f"Polytape on {label(run, device)}" for device in run.devices)
    return ["", *ours, *(label(run, peer) for peer in run.peers)]


def _results(run: Run, name: str) -> list[Result]:
    return [*(run.ours(name, d) for d in run.devices), *(run.peer(name, p) for p in run.peers)]


def _table(run: Run, head: Row, rows: Iterable[Row]) -> str:
    if not (body := [f"| {' | '.join(row)} |" for row in rows]):
        return ""
    trial = [f"A trial, with sizes divided by {run.shrink}.", ""] if run.shrink > 1 else []
    cut = [] if run.finished else ["The run was cut short, so a faster peer may be missing.", ""]
    return "\n".join([*trial, *cut, f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body])
