"""Measures dimensions and loops: `python -m benchmarks.dynamic_sizes --device D [bert] [lstm]`.

bert: an export of BERT-base in float16, with seeded weights, serves 200 requests of random batch
(1 to 32) and length (5 to 512). A request starts from host arrays and ends when the device is idle.
Some of them, from the smallest to the largest, also run with a plan for that size alone. The export
needs torch, onnxscript and transformers.

lstm: an AdamW step of an LSTM, with `scan` and unrolled. Compile time runs from the first call to
its result, with empty caches and no autotuning.

Each row has a process of its own. They are timed one at a time, when all have compiled.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from benchmarks import exported
from benchmarks.checks import relative_error
from benchmarks.probes import EMPTY_CACHES
from benchmarks.seeded import normal, padding_mask
from benchmarks.with_polytape import training
from polytape import nn
from polytape.nn import functional as F

_SPAWN = multiprocessing.get_context("spawn")
_REQUESTS = 200
_BERT_COLUMNS = (
    "Device",
    "Compilations",
    "Unseen size, ms",
    "Repeated, ms",
    "Median difference, ms",
    "Repeated over static",
)
_LSTM_COLUMNS = "Device", "Width", "Steps", "Form", "Compile, s", "Step, ms"
_LSTM_SIZES = (64, 16, 1000), (512, 64, 200)  # The width, the batch and the steps.


class _Turns(NamedTuple):
    """Lets rows compile together, and then time one after another."""

    lock: Any
    barrier: Any

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.barrier.wait()
        with self.lock:
            yield
        self.barrier.wait()


@contextmanager
def _engine(device: str, turns: _Turns, **options: Any) -> Iterator[pt.Engine]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({key: x.format(folder) for key, x in EMPTY_CACHES.items()})
        try:
            with pt.Engine(device, strict=True, **options) as engine:
                yield engine
        except BaseException:
            turns.barrier.abort()
            raise


def _locking_after_compile(lock: Any, held: ExitStack, device: Any) -> Any:
    """Autotuning follows the driver's compilation, and needs the device for itself."""

    def compile_and_lock(*arguments: Any) -> Any:
        held.close()
        kernels = compile(*arguments)
        held.enter_context(lock)
        return kernels

    if compile := getattr(device, "compile", None):
        device.compile = compile_and_lock
    return device


def _milliseconds(engine: pt.Engine, call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    engine.synchronize()
    return (time.perf_counter() - start) * 1e3


def _repeated(engine: pt.Engine, call: Callable[[], object], repeats: int = 5) -> float:
    times = [_milliseconds(engine, call) for _ in range(repeats + 3)]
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


def _server(path: Path, shape: tuple[int, ...] | None = None) -> Callable[..., pt.Tensor]:
    """Load the model, perhaps with this static shape for its inputs."""
    import onnx

    import polytape_onnx

    proto = onnx.load(path)
    for port in proto.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, shape or (), strict=False):
            dim.dim_value = size
    model = polytape_onnx.load(proto)
    return lambda arrays: next(iter(model(dict(zip(model.inputs, arrays, strict=True))).values()))


def bert(device: str, path: Path, shrink: int, static_plans: int, turns: _Turns) -> list[str]:
    requests, held = _requests(shrink), ExitStack()
    ordered = sorted(requests, key=lambda request: request[0].size)
    compared = [ordered[i] for i in np.linspace(0, len(ordered) - 1, static_plans).astype(int)]
    wrap = functools.partial(_locking_after_compile, turns.lock, held)
    with _engine(device, turns, wrap=wrap) as engine, held:
        statics = []
        for request in compared:
            statics.append(_server(path, request[0].shape))
            statics[-1](request).numpy()
            held.close()
        serve, before = _server(path), engine.compilations
        calls = [functools.partial(serve, request) for request in requests]
        unseen = [_milliseconds(engine, calls[0])]
        held.close()
        with _Turns(nullcontext(), turns.barrier).timing(), held:
            held.enter_context(turns.lock)
            unseen += [_milliseconds(engine, call) for call in calls[1:]]
            compilations = engine.compilations - before
            repeated = [_repeated(engine, call, 1) for call in calls]
            ratios = [_compare(engine, serve, *x) for x in zip(statics, compared, strict=True)]
    medians = map(statistics.median, (unseen, repeated, np.subtract(unseen, repeated)))
    return [device, str(compilations), *(f"{x:.1f}" for x in medians), "; ".join(ratios)]


def _compare(engine: pt.Engine, dynamic: Any, static: Any, request: list[np.ndarray]) -> str:
    calls = [functools.partial(serve, request) for serve in (dynamic, static)]
    found, expected = (call().numpy().astype(np.float64) for call in calls)
    relative_error("the hidden states", found, expected, 2e-2)
    ours, theirs = np.median([[_repeated(engine, call) for call in calls] for _ in range(5)], 0)
    batch, length = request[0].shape
    return f"{batch} x {length}: {ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}"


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


def lstm(device: str, size: tuple[int, int], steps: int, form: str, turns: _Turns) -> list[str]:
    (width, batch), rng = size, np.random.default_rng(0)
    arrays = [normal(rng, steps, batch, n) for n in (width // 2, width)]
    with _engine(device, turns, tune="off") as engine:
        step, tensors = _lstm_step(width, form), list(map(pt.asarray, arrays))
        engine.synchronize()
        start = time.perf_counter()
        losses = [step(*tensors).item()]
        seconds = time.perf_counter() - start
        losses.append(step(*tensors).item())
        with turns.timing():
            milliseconds = _repeated(engine, lambda: step(*tensors), 15)
    if width == _LSTM_SIZES[0][0]:
        with pt.Engine("reference"):
            step = _lstm_step(width, "scan")
            np.testing.assert_allclose(losses, [step(*arrays).item() for _ in losses], 1e-4)
    return [device, str(width), f"{steps:,}", form, f"{seconds:.1f}", f"{milliseconds:.2f}"]


def _print_table(
    columns: Sequence[str], measure: Callable[..., list[str]], rows: Sequence[Any], jobs: int
) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for start in range(0, len(rows), jobs):
        group = rows[start : start + jobs]
        with _SPAWN.Manager() as manager, ProcessPoolExecutor(len(group), _SPAWN) as pool:
            turns = _Turns(manager.Lock(), manager.Barrier(len(group)))
            futures = [pool.submit(measure, *row, turns) for row in group]
            # A row that fails breaks the barrier for the others.
            for future in futures:
                if not isinstance(future.exception(), threading.BrokenBarrierError):
                    print(f"| {' | '.join(future.result())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic_sizes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="bert or lstm; both by default")
    parser.add_argument("--device", action="append", required=True, help="can be repeated")
    parser.add_argument("--jobs", type=int, default=1, help="rows to compile at once")
    parser.add_argument("--static-plans", type=int, default=7, help="requests to compare")
    parser.add_argument("--export", type=Path, help="keep the ONNX file here, and reuse it")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial")
    options = parser.parse_args()
    names, shrink = options.names or ["bert", "lstm"], options.shrink
    if unknown := set(names) - {"bert", "lstm"}:
        parser.error(f"unknown: {', '.join(unknown)}; choose from bert, lstm")
    if "bert" in names:
        with tempfile.TemporaryDirectory() as folder:
            path = options.export or Path(folder, "bert.onnx")
            if not path.exists():
                with ProcessPoolExecutor(1, _SPAWN) as pool:
                    pool.submit(export_bert, path, shrink).result()
            rows: list[Any] = [(x, path, shrink, options.static_plans) for x in options.device]
            _print_table(_BERT_COLUMNS, bert, rows, options.jobs)
    if "lstm" in names:
        rows = [
            (device, (width, batch), *case)
            for width, batch, steps in _LSTM_SIZES[: 2 if shrink == 1 else 1]
            for device in options.device
            for case in (
                (10, "scan"),
                *((max(steps // shrink, 2), x) for x in ("scan", "unrolled")),
            )
        ]
        _print_table(_LSTM_COLUMNS, lstm, rows, options.jobs)


if __name__ == "__main__":
    main()
