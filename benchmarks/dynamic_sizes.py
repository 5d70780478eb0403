"""Measures dimensions and loops: `python -m benchmarks.dynamic_sizes --device D [bert] [lstm]`.

bert: an export of BERT-base in float16, with seeded weights, serves 200 requests of random batch
(1 to 32) and length (5 to 512). A request starts from host arrays and ends when the device is idle.
Some of them, from the smallest to the largest, also run with a plan for that size alone. The export
needs torch, onnxscript and transformers.

lstm: an AdamW step of an LSTM, with `scan` and unrolled. Compile time runs from the first call to
its result, with empty caches.

Each row has a process of its own. Only one of them uses the device at a time.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import polytape as pt
from benchmarks import exported
from benchmarks.checks import relative_error
from benchmarks.probes import EMPTY_CACHES
from benchmarks.seeded import normal, padding_mask
from benchmarks.with_polytape import training
from polytape import nn
from polytape.nn import functional as F

_REQUESTS, _REPEATS = 200, 7
_BERT_COLUMNS = (
    "Device",
    "Compilations",
    "Unseen size, ms",
    "Repeated, ms",
    "Median difference, ms",
    "Repeated over static",
)
_LSTM_COLUMNS = "Device", "Width", "Steps", "Form", "Compile, s", "Step, ms"
_LSTM_SIZES = (64, 16), (512, 64)  # The width and the batch.


@contextmanager
def _engine(device: str, lock: Any) -> Iterator[tuple[pt.Engine, Callable[[], float]]]:
    """Yield an engine with empty caches, and a clock that stops while it waits for the device."""
    waited = 0.0

    def unlocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal waited
            lock.release()
            try:
                return method(*arguments)
            finally:
                start = time.perf_counter()
                lock.acquire()
                waited += time.perf_counter() - start

        return call

    def wrap(opened: Any) -> Any:
        if hasattr(opened, "compile"):
            opened.compile = unlocked(opened.compile)
        return opened

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({key: x.format(folder) for key, x in EMPTY_CACHES.items()})
        with pt.Engine(device, strict=True, wrap=wrap) as engine, lock:
            yield engine, lambda: time.perf_counter() - waited


def _milliseconds(engine: pt.Engine, call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    engine.synchronize()
    return (time.perf_counter() - start) * 1e3


def _repeated(engine: pt.Engine, call: Callable[[], object]) -> float:
    times = [_milliseconds(engine, call) for _ in range(_REPEATS + 3)]
    return statistics.median(times[3:])


def _requests(shrink: int) -> list[list[np.ndarray]]:
    rng, requests = np.random.default_rng(0), []
    for _ in range(max(_REQUESTS // shrink, 4)):
        shape = (int(rng.integers(1, 33)), int(rng.integers(5, max(512 // shrink, 8) + 1)))
        tokens = rng.integers(30522 // shrink, size=shape)
        requests.append([tokens, padding_mask(rng, *shape).astype(np.int64)])
    return requests


def export_bert(path: Path, shrink: int) -> None:
    batch = functools.partial(exported.sentences, 4, 32)
    axes = {0: "batch", 1: "length"}
    path.write_bytes(
        exported.export("bert", batch, np.random.default_rng(0), shrink, axes).config.onnx
    )


def bert(device: str, path: Path, shrink: int, static_plans: int, lock: Any) -> list[str]:
    import polytape_onnx

    requests = _requests(shrink)
    with _engine(device, lock) as (engine, _):
        model = polytape_onnx.load(path)

        def serve(*arrays: Any) -> pt.Tensor:
            return next(iter(model(dict(zip(model.inputs, arrays, strict=True))).values()))

        calls = [functools.partial(serve, *request) for request in requests]
        unseen = [_milliseconds(engine, call) for call in calls]
        compilations = engine.compilations
        repeated = [_repeated(engine, call) for call in calls]
        ordered, ratios = sorted(requests, key=lambda request: request[0].size), []
        for position in np.linspace(0, len(ordered) - 1, static_plans).astype(int):
            request, static = ordered[position], pt.jit(serve, dynamic=False)
            found, expected = (f(*request).numpy().astype(np.float64) for f in (serve, static))
            relative_error("the hidden states", found, expected, 2e-2)
            pairs = [
                [_repeated(engine, functools.partial(f, *request)) for f in (serve, static)]
                for _ in range(3)
            ]
            ours, theirs = np.median(pairs, 0)
            ratios.append(
                "{} x {}: ".format(*request[0].shape)
                + f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}"
            )
    medians = map(statistics.median, (unseen, repeated, np.subtract(unseen, repeated)))
    return [device, str(compilations), *(f"{x:.1f}" for x in medians), "; ".join(ratios)]


def _unrolled(layer: nn.LSTM, x: pt.Tensor) -> pt.Tensor:
    """Compute what the layer does, in a Python loop. One matmul projects all inputs, as there."""
    weights: Any = layer
    h = c = pt.zeros((x.shape[1], layer.hidden_size))
    outputs = []
    for projected in pt.unstack(F.linear(x, weights.weight_ih_l0, weights.bias_ih_l0)):
        gates = projected + F.linear(h, weights.weight_hh_l0, weights.bias_hh_l0)
        i, f, g, o = pt.unstack(gates.reshape(len(h), 4, -1), axis=1)
        c = F.sigmoid(f) * c + F.sigmoid(i) * pt.tanh(g)
        h = F.sigmoid(o) * pt.tanh(c)
        outputs.append(h)
    return pt.stack(outputs)


def _lstm_step(width: int, form: str) -> Callable[..., pt.Tensor]:
    pt.manual_seed(0)
    layer = nn.LSTM(width // 2, width)
    forward = functools.partial(_unrolled, layer) if form == "unrolled" else lambda x: layer(x)[0]
    return pt.jit(training(layer, lambda x, y: ((forward(x) - y) ** 2).mean()))


def lstm(device: str, size: tuple[int, int], steps: int, form: str, lock: Any) -> list[str]:
    (width, batch), rng = size, np.random.default_rng(0)
    arrays = [normal(rng, steps, batch, n) for n in (width // 2, width)]
    with _engine(device, lock) as (engine, clock):
        step, tensors = _lstm_step(width, form), list(map(pt.asarray, arrays))
        start = clock()
        losses = [step(*tensors).item()]
        seconds = clock() - start
        losses.append(step(*tensors).item())
        milliseconds = statistics.median(
            _repeated(engine, lambda: step(*tensors)) for _ in range(3)
        )
    if width * steps <= 64_000:
        with pt.Engine("reference"):
            step = _lstm_step(width, "scan")
            np.testing.assert_allclose(losses, [step(*arrays).item() for _ in losses], 1e-4)
    return [device, str(width), f"{steps:,}", form, f"{seconds:.1f}", f"{milliseconds:.2f}"]


def _print_table(columns: tuple[str, ...], jobs: list[Any]) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for job in jobs:
        print(f"| {' | '.join(job.result())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic_sizes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="bert or lstm; both by default")
    parser.add_argument("--device", action="append", required=True, help="can be repeated")
    parser.add_argument("--jobs", type=int, default=1, help="rows to compile at once")
    parser.add_argument("--static-plans", type=int, default=8, help="requests to compare")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    names, shrink = options.names or ["bert", "lstm"], options.shrink
    if unknown := set(names) - {"bert", "lstm"}:
        parser.error(f"unknown: {', '.join(unknown)}; choose from bert, lstm")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool,
    ):
        lock, path = manager.Lock(), Path(folder, "bert.onnx")
        if "bert" in names:
            pool.submit(export_bert, path, shrink).result()
            given = path, shrink, options.static_plans, lock
            _print_table(_BERT_COLUMNS, [pool.submit(bert, x, *given) for x in options.device])
        if "lstm" in names:
            longest = max(1000 // shrink, 2)
            rows = [
                (device, size, *case)
                for device in options.device
                for size in _LSTM_SIZES[: 2 if shrink == 1 else 1]
                for case in ((10, "scan"), (longest, "scan"), (longest, "unrolled"))
            ]
            _print_table(_LSTM_COLUMNS, [pool.submit(lstm, *row, lock) for row in rows])


if __name__ == "__main__":
    main()
