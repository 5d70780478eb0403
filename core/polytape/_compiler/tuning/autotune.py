"""Autotuning: times a body's candidates on the device, and prefers the fastest correct one.

The winner's name goes into the disk cache, so each body is tuned once for each device and driver.
"""

from __future__ import annotations

import itertools
import time

from polytape._base.symbolic.sizes import hint
from polytape._compiler.launch.lower import LoweredCandidate
from polytape._compiler.launch.roofline import count_flops
from polytape._compiler.loader import Loader
from polytape._compiler.planner import Planner
from polytape._compiler.target import Tune
from polytape._compiler.tuning.benchmark import Benchmark
from polytape._compiler.tuning.select import Selection
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.gemm.gemv_config import MAX_VECTORS
from polytape._templates.gemm.problem import Matmul

_QUICK_CANDIDATES = 4
_QUICK_SECONDS = 3.0
_QUICK_MARGIN = 1.12  # A cost model's error. A candidate that it puts further behind is not timed.
_QUICK_MIN_SHARE = 0.01  # Of a run's time, for all tasks with the same body.
_BATCH_KERNELS = 48
# Less work than this takes about as long as a launch, whichever kernel does it.
_QUICK_MIN_BYTES = 6 << 20
_QUICK_MIN_MULTIPLICATIONS = 1 << 26
# A GEMV that is shorter than so many launches finds its matrix in the cache while it is timed. In a
# model it does not, and it overlaps with its neighbours, so the timing would mislead.
_QUICK_MIN_GEMV_LAUNCHES = 16


def autotune(planner: Planner, loader: Loader) -> bool:
    """Tune the planner's selections, the largest first. Return whether none was left untuned."""
    tune, spec = planner.options.tune, planner.target.spec
    if tune == "quick" and spec.slow_compiler:
        return True
    device, pending = spec.to_json(), list[tuple[str, Selection]]()
    work = {x: n * _seconds(hint(x.body), spec) for x, n in planner.runs().items()}
    least = _QUICK_MIN_SHARE * sum(work.values()) if tune == "quick" else 0
    for selection in planner.selections.values():
        names, body = selection.names, selection.body
        if body.variables:  # The best kernel for an example is not the best for its neighbours.
            continue
        is_worth_it = work.get(selection, 0) >= least and _is_worth_tuning(body, tune, spec)
        if len(names) < 2 or planner.options.candidate in names or not is_worth_it:
            continue
        key = f"tuning {tune} {names} {_describe(body)} {device}"
        remembered = (loader.cache.get(key) or b"").decode(errors="replace")
        if remembered in names:
            selection.prefer(remembered)
        else:
            pending.append((key, selection))

    # Each batch is compiled in parallel and then timed in full, so that no compilation is wasted.
    pending.sort(key=lambda entry: work.get(entry[1], 0))
    seconds, complete = 0.0, True
    while pending and (tune != "quick" or seconds < _QUICK_SECONDS):
        batch: list[tuple[str, Selection, Benchmark]] = []
        while pending and sum(len(x.dispatches) for *_, x in batch) < _BATCH_KERNELS:
            key, selection = pending.pop()
            candidates = _candidates_to_time(selection, tune)
            if len(candidates) > 1:
                batch.append(
                    (key, selection, Benchmark(selection.body, candidates, planner.target))
                )
        handles = loader.build(d for *_, benchmark in batch for d in benchmark.dispatches)
        start = time.perf_counter()
        for key, selection, benchmark in batch:
            fastest = benchmark.fastest(loader.device, handles)
            if fastest is None:
                complete = False
            else:
                selection.prefer(fastest.name)
                loader.cache.put(key, fastest.name.encode())
        seconds += time.perf_counter() - start
    return complete and not pending


def _seconds(body: Graph, spec: DeviceSpec) -> float:
    """Estimate a body's time by its roofline, which is enough to tell its share of a run."""
    costs, counts = spec.costs, count_flops(body)
    nbytes = sum(body.values[value].nbytes for value in (*body.inputs, *body.outputs))
    rate = costs.ops_per_second
    if counts.dtype is not None and any(x.dtype == counts.dtype.name for x in spec.matrix_units):
        rate *= costs.gemm.matrix_fmas_per_cycle / costs.gemm.fmas_per_cycle
    return costs.launch_seconds + max(nbytes / costs.bytes_per_second, counts.flops / 2 / rate)


def _is_worth_tuning(body: Graph, tune: Tune, spec: DeviceSpec) -> bool:
    if tune != "quick":
        return tune == "full"
    moved = sum(body.values[value].nbytes for value in (*body.inputs, *body.outputs))
    matmul = Matmul.of(body, with_reductions=True)
    if matmul is not None and not spec.cpu and min(matmul.m, matmul.n) <= MAX_VECTORS:
        launch_bytes = spec.costs.launch_seconds * spec.costs.bytes_per_second
        return moved >= max(_QUICK_MIN_BYTES, _QUICK_MIN_GEMV_LAUNCHES * launch_bytes)
    multiplications = matmul.batch * matmul.m * matmul.n * matmul.k if matmul else 0
    return moved >= _QUICK_MIN_BYTES or multiplications >= _QUICK_MIN_MULTIPLICATIONS


def _candidates_to_time(selection: Selection, tune: Tune) -> list[LoweredCandidate]:
    """Return the default candidate, followed by those to compare it with."""
    default = selection.best()
    if not isinstance(default, LoweredCandidate):
        return []
    later = selection.offered[selection.names.index(default.name) + 1 :]
    if tune == "full":
        return [default, *selection.fitting(later)]
    estimate = selection.offered[selection.names.index(default.name)].estimate
    if estimate is not None:
        limit = estimate * _QUICK_MARGIN
        later = [
            c
            for c in later
            if (c in selection.from_plugins if c.estimate is None else c.estimate <= limit)
        ]
    portable = selection.fitting(c for c in later if c not in selection.from_plugins)
    count = 1 if selection.offered[0].preferred else _QUICK_CANDIDATES - 1
    from_plugins = selection.fitting(c for c in later if c in selection.from_plugins)
    return [default, *itertools.islice(portable, count), *from_plugins]


def _describe(body: Graph) -> str:
    """Describe the body by a text that is the same in every process."""
    commands = [(c.op.name, c.operands, c.attrs) for c in body.commands]
    return f"{[str(spec) for spec in body.values]} {commands} {body.outputs}"
