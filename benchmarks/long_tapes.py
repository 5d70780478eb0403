"""Measures how costs grow with a tape's length: `python -m benchmarks.long_tapes --device D`.

Each tape runs in its own process, with empty caches and no autotuning. Compile time includes the
driver and the first run. Run time is the median of five, and memory is the growth of the peak RSS.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import polytape as pt
from benchmarks.probes import EMPTY_CACHES

Work = tuple[Callable[..., pt.Tensor], list[np.ndarray]]
_COLUMNS = "Commands", "Record, s", "Save and load, s", "Compile, s", "Run, ms", "Host, MiB"


def _chain(commands: int) -> Work:
    def function(x: pt.Tensor, weight: pt.Tensor) -> pt.Tensor:
        for _ in range(commands // 2):
            x = pt.tanh(x @ weight)
        return x

    rng = np.random.default_rng(0)
    # Each step is a contraction, so that rounding errors do not accumulate.
    weight = 2 * np.eye(32) + rng.standard_normal((32, 32)) / 100
    return function, [x.astype(np.float32) for x in (rng.choice([-1, 1], (32, 32)), weight)]


CASES: dict[str, tuple[Callable[[int], Work], int]] = {
    "Matmul and tanh": (_chain, 10_000),
    "Matmul and tanh, ten times as long": (_chain, 100_000),
}


def _peak_mib() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)


def measure(name: str, device: str, shrink: int, timing_lock: Any) -> list[str]:
    """Measure one tape, and check two of its runs against the reference."""
    seconds: list[float] = []

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds.append(time.perf_counter() - start)

    make, size = CASES[name]
    with tempfile.TemporaryDirectory() as folder, pt.Engine("reference") as reference:
        os.environ.update({key: x.format(folder) for key, x in EMPTY_CACHES.items()})
        function, arrays = make(max(size // shrink, 2))
        with pt.Engine(device, strict=True, tune="off") as engine:
            before = _peak_mib()
            with timed(), reference.activate():
                tape = pt.jit(function).tape(*arrays)
            with timed():
                tape = pt.Tape.from_bytes(tape.to_bytes())
            tensors = list(map(pt.asarray, arrays))
            with timed():
                program = engine.compile(tape)
                found = [program(*tensors).numpy()]
            found.append(program(*tensors).numpy())
            with timing_lock:
                for _ in range(5):
                    with timed():
                        program(*tensors).numpy()
            grown = _peak_mib() - before
        expected = reference.compile(tape)
        np.testing.assert_allclose(found, [expected(*arrays).numpy() for _ in found], 1e-4)
    return [
        f"{len(tape.graph.commands):,}",
        *(f"{x:.1f}" for x in (*seconds[:3], statistics.median(seconds[3:]) * 1e3)),
        f"{grown:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_tapes", description=__doc__)
    parser.add_argument("--device", action="append", required=True, help="can be repeated")
    parser.add_argument("--jobs", type=int, default=1, help="tapes to compile at once")
    parser.add_argument("--shrink", type=int, default=1, help="divide the lengths, for a trial")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    rows = [(device, name) for device in options.device for name in CASES]
    print(f"| Device | Tape | {' | '.join(_COLUMNS)} |\n{'|---' * (2 + len(_COLUMNS))}|")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool,
    ):
        timing_lock = manager.Lock()
        jobs = [
            pool.submit(measure, name, device, options.shrink, timing_lock) for device, name in rows
        ]
        for row, job in zip(rows, jobs, strict=True):
            print(f"| {' | '.join([*row, *job.result()])} |", flush=True)


if __name__ == "__main__":
    main()
