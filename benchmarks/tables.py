"""Formats runs as Markdown tables. The first run supplies the main ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.pool import Result
from benchmarks.results import Run, backend, label, with_headings
from benchmarks.workloads import GROUPS

Row = Sequence[str]

COMMAND_MODES = {"together": "The three buffers in one `run`", "apart": "A `run` for each"}


def ratios(runs: Sequence[Run]) -> str:
    """Tabulate Polytape's speed as a multiple of the best peer's."""
    run = runs[0]

    def cell(name: str, device: str) -> str:
        speed = run.speed(name, device)
        return _figure(run.ours(name, device), "", "") if speed is None else f"{speed:.2f}"

    def title(name: str) -> str:
        """Name any peer that failed, because it might have been the fastest."""
        failed = [label(run, peer) for peer in run.peers if "error" in run.peer(name, peer)]
        return f"{name} ({', '.join(failed)} **failed**)" if failed else name

    def row(name: str) -> Row:
        return [title(name), *(cell(name, device) for device in run.devices)]

    head = ["", *(label(run, device) for device in run.devices)]
    return _table(run, head, _grouped(run.compared(), row))


def times(runs: Sequence[Run]) -> str:
    """Tabulate microseconds per step, with the best peer's in bold."""
    run = runs[0]

    def row(name: str) -> Row:
        best = run.best_peer(name, run.ours(name, run.devices[0]).get("on_cpu", False))
        cells = [_figure(found, "microseconds", ".0f") for found in _results(run, name)]
        pairs = zip([*run.devices, *run.peers], cells, strict=True)
        return [name, *(f"**{cell}**" if who == best else cell for who, cell in pairs)]

    return _table(run, _contenders(run), _grouped(run.names(), row))


def first_calls(runs: Sequence[Run]) -> str:
    """Tabulate the seconds of first calls, from a run that prepared one contender at a time."""
    run = next((run for run in runs if run.jobs == 1 and run.devices == runs[0].devices), None)
    if run is None:
        return ""
    rows = [
        [name, *(_figure(found, "first_call_seconds", ".1f") for found in _results(run, name))]
        for name in run.names()
    ]
    return _table(run, _contenders(run), rows)


def others(runs: Sequence[Run]) -> str:
    """Tabulate host overheads, memory use and CPU speed. A probe's last run counts."""
    probes = {row[0]: row for run in runs for row in (*_probe_rows(run), *_device_rows(run))}
    rows = [*probes.values(), *(row for run in runs for row in _workload_rows(run))]
    return _table(runs[0], ["", "Measured"], rows)


def commands(runs: Sequence[Run]) -> str:
    """Tabulate microseconds per step of mlp-train as command buffers, and the ratio to `jit`."""
    for run in runs:
        if any(who.startswith("commands:") for who in run.workloads.get("mlp-train", {})):
            break
    else:
        return ""

    def cell(mode: str, device: str) -> str:
        found = run.workloads["mlp-train"].get(f"commands:{mode}:{device}", {})
        ratio = _ratio(found, run.ours("mlp-train", device), "microseconds")
        return _figure(found, "microseconds", ".0f") + (f" ({ratio:.2f})" if ratio else "")

    jit = [_figure(run.ours("mlp-train", device), "microseconds", ".0f") for device in run.devices]
    rows = [
        [title, *(cell(mode, device) for device in run.devices)]
        for mode, title in COMMAND_MODES.items()
    ]
    return _table(run, ["", *(label(run, d) for d in run.devices)], [["Under `jit`", *jit], *rows])


def versions(runs: Sequence[Run]) -> str:
    """List the hosts, and the versions of the libraries and drivers."""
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
    on = f"on {label(run, run.devices[0])}"
    # Each probe has a title, a unit, the key of its figure, and the key of a divisor if any.
    probes = {
        "first-call-cold": (f"First call of mlp-train {on}, empty caches", " s", "seconds", ""),
        "first-call-warm": (f"First call of mlp-train {on}, warm caches", " s", "seconds", ""),
        "import": ("`import polytape` relative to `import numpy`", "x", "seconds", "numpy_seconds"),
        "eager-op": (f"Host time of a cached eager op {on}", " µs", "microseconds", ""),
        "long-tape": ("Compile time for a 10x longer tape", "x", "long_seconds", "short_seconds"),
    }
    for key, (title, unit, figure, divisor) in probes.items():
        found = run.probes.get(key, {})
        if "error" in found:
            yield title, "**failed**"
        elif found:
            yield title, f"{found[figure] / found.get(divisor, 1):.2f}{unit}"


def _device_rows(run: Run) -> Iterator[Row]:
    """Yield the probes that run on each device."""

    def first_call(found: Result) -> str:
        load = found["load_seconds"]
        return f"{load:.2f} s to load, then {found['seconds'] - load:.2f} s"

    def peaks(found: Result) -> str:
        pairs = zip(found["peak_bytes"], found["lengths"], strict=True)
        return ", ".join(f"{size / 2**20:.0f} MiB at length {length}" for size, length in pairs)

    probes = {
        "bert-first-call-cold": ("First call of bert on {}, empty caches", first_call),
        "bert-first-call-warm": ("First call of bert on {}, warm caches", first_call),
        "attention-memory": ("Peak memory of masked attention's gradient on {}", peaks),
    }
    for key, (title, describe) in probes.items():
        for device in run.devices:
            if found := run.probes.get(f"{key}:{device}"):
                figure = "**failed**" if "error" in found else describe(found)
                yield title.format(label(run, device)), figure


def _workload_rows(run: Run) -> Iterator[Row]:
    peaks = {label(run, device): run.ours("gpt2-train", device) for device in run.devices}
    peaks["PyTorch compiled"] = run.peer("gpt2-train", "torch:compiled")
    yield from _memory_row("Peak memory of gpt2-train", peaks, "peak_bytes")
    names = {"float16": "gpt2-decode", "int8": "gpt2-decode-int8", "int4": "gpt2-decode-int4"}
    weights = {format: run.ours(name, run.devices[0]) for format, name in names.items()}
    yield from _memory_row("Weights of gpt2-decode", weights, "weight_bytes")
    for name in ("llama-decode", "llama-prefill"):
        pairs = {
            label(run, d): (run.ours(name, d), run.ours(f"{name}-int4", d)) for d in run.devices
        }
        yield from _speedup_row(f"Speed of {name} in int4, over bfloat16's", pairs)
    for device in (device for device in run.devices if backend(device) == "webgpu"):
        pairs = {x: (run.peer(x, "onnxruntime"), run.ours(x, device)) for x in run.names()}
        yield from _speedup_row(f"Speed on {label(run, device)}, over ONNX Runtime's", pairs)
    for device in run.devices:
        for name in ("mlp-train", "fused-norm"):
            ours = run.ours(name, device)
            eager = run.peer(name, "torch:cpu") or run.peer(name, "torch:eager")
            speedup = _ratio(eager, ours, "microseconds")
            if speedup and ours["on_cpu"] and eager["on_cpu"]:
                title = f"CPU speedup of {name} on {label(run, device)} over PyTorch eager"
                yield title, f"{speedup:.2f}x"


def _memory_row(title: str, results: dict[str, Result], key: str) -> Iterator[Row]:
    sizes = [f"{name} {found[key] / 2**20:.0f}" for name, found in results.items() if key in found]
    if sizes:
        yield f"{title}, MiB", ", ".join(sizes)


def _speedup_row(title: str, pairs: dict[str, tuple[Result, Result]]) -> Iterator[Row]:
    """Yield a row with the speed of each pair's second result over its first's, if any has both."""
    speedups = {name: _ratio(*pair, "microseconds") for name, pair in pairs.items()}
    cells = [f"{name} {speedup:.2f}x" for name, speedup in speedups.items() if speedup]
    if cells:
        yield title, ", ".join(cells)


def _grouped(names: list[str], row: Callable[[str], Row]) -> list[Row]:
    """Return a row for each workload, and a heading row for each group."""
    blanks = [""] * (len(row(names[0])) - 1) if names else []
    return [[f"**{x}**", *blanks] if x in GROUPS else row(x) for x in with_headings(names)]


def _ratio(a: Result, b: Result, key: str) -> float | None:
    return a[key] / b[key] if key in a and key in b else None


def _figure(found: Result, key: str, format: str) -> str:
    if "error" in found:
        return "**failed**"
    return f"{found[key]:{format}}" if key in found else ""


def _contenders(run: Run) -> Row:
    ours = (f"Polytape on {label(run, device)}" for device in run.devices)
    return ["", *ours, *(label(run, peer) for peer in run.peers)]


def _results(run: Run, name: str) -> list[Result]:
    return [*(run.ours(name, d) for d in run.devices), *(run.peer(name, p) for p in run.peers)]


def _table(run: Run, head: Row, rows: Iterable[Row]) -> str:
    body = [f"| {' | '.join(row)} |" for row in rows]
    if not body:
        return ""
    trial = [f"A trial, with sizes divided by {run.shrink}.", ""] if run.shrink > 1 else []
    cut = [] if run.finished else ["The run was cut short, so a faster peer may be missing.", ""]
    return "\n".join([*trial, *cut, f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body])
