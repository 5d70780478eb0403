"""Measures a pipeline's frame rate and a stage's overhead: `python -m benchmarks.pipeline`.

A stream cycles through 32 random frames under `process_all`, and the main thread takes each result,
which stays on the device. The first result is checked against the reference. A figure is the median
of seven batches, each of which ends with one synchronization.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

import polytape as pt
from benchmarks.inputs import DEVIATION, MEAN
from polytape_media import Frame, change_layout, normalize, resize
from polytape_pipeline import IterableStream, Pipeline, Stage, StageBuilder

BATCHES = 7
SIZE = 640, 360
GAIN = 1.1
DISTINCT_FRAMES = 32  # At 1080p, this many frames do not fit in a CPU's caches.


def stages() -> list[Stage]:
    return [
        StageBuilder("convert").apply(lambda frame: frame.to_rgb(pt.float32)).build(),
        StageBuilder("resize").apply(lambda x: resize(x, *SIZE)).build(),
        StageBuilder("grade")
        .parameter("gain", GAIN)
        .apply(lambda x, gain: pt.clip(x * gain, 0, 255))
        .build(),
        StageBuilder("normalize")
        .apply(lambda x: change_layout(normalize(x, MEAN, DEVIATION, scale=1)))
        .build(),
    ]


def streamed(
    pipeline: Pipeline, frames: Sequence[Any], seconds: float, *, copy: bool = True
) -> tuple[float, Any]:
    """Return the median frame rate after a warm-up batch, and the first frame's result."""
    pipeline.add_stream(IterableStream("source", itertools.cycle(frames), copy=copy))
    with pipeline, pipeline.results() as results:
        first = next(results).numpy()
        return rate(lambda: next(results), pipeline.engine.synchronize, seconds), first


def rate(step: Callable[[], object], wait: Callable[[], object], seconds: float) -> float:
    rates = []
    for length in (3 * seconds, *[seconds] * BATCHES):
        began, count = time.perf_counter(), 0
        while not count or time.perf_counter() - began < length:
            step()
            count += 1
        wait()
        rates.append(count / (time.perf_counter() - began))
    return statistics.median(rates[1:])


def with_polytape(
    device: str, arrays: Sequence[np.ndarray], seconds: float, *, pinned: bool, keep: Any
) -> float:
    expected = Pipeline(stages=stages(), device="reference").run_once(nv12(arrays[0])).numpy()
    with pt.Engine(device, strict=True) as engine:
        if pinned:
            arrays = [
                np.positive(x, out=engine.pinned(x.shape, x.dtype, wait=False)) for x in arrays
            ]
        pipeline = Pipeline(stages=stages(), keep=keep)
        found, first = streamed(pipeline, [nv12(x) for x in arrays], seconds, copy=not pinned)
    np.testing.assert_allclose(first, expected, rtol=0, atol=1e-4)
    return found


def nv12(array: np.ndarray) -> Frame:
    return Frame.from_array(array, "nv12", matrix="bt709", range="limited")


def with_torch(
    arrays: Sequence[np.ndarray], seconds: float, *, pinned: bool, compiled: bool
) -> float:
    """Do the same work in a loop. All cores copy pageable frames into two pinned buffers."""
    # Otherwise Inductor's compile workers would still be starting while the frames are copied.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch

    from benchmarks.with_torch import resized

    mean, deviation = (torch.tensor(x, device="cuda").reshape(3, 1, 1) for x in (MEAN, DEVIATION))

    def work(frame: Any) -> Any:
        return ((resized(frame, SIZE[::-1]) * GAIN).clamp(0, 255) - mean) / deviation

    run = torch.compile(work, fullgraph=True) if compiled else work
    tensors = [torch.from_numpy(x) for x in arrays]
    sources = itertools.cycle([x.pin_memory() for x in tensors] if pinned else tensors)
    buffers = itertools.cycle([(tensors[0].pin_memory(), torch.cuda.Event()) for _ in range(2)])

    def step() -> None:
        (buffer, uploaded), source = next(buffers), next(sources)
        uploaded.synchronize()
        frame = (source if pinned else buffer.copy_(source)).to("cuda", non_blocking=True)
        uploaded.record()
        run(frame)

    step()
    return rate(step, torch.cuda.synchronize, seconds)


def stage_cost(step: Callable[[StageBuilder], StageBuilder], seconds: float) -> float:
    """Return a stage's seconds per frame on the reference, from the time that ten more add."""
    times = []
    for count in (1, 11):
        made = [step(StageBuilder(f"stage{k}")).build() for k in range(count)]
        pipeline = Pipeline(stages=made, device="reference")
        times.append(1 / streamed(pipeline, [np.ones(4, np.float32)], seconds)[0])
    return (times[1] - times[0]) / 10


def main(
    devices: Annotated[list[str] | None, typer.Option("--device")] = None,
    height: Annotated[int, typer.Option(min=18, help="A multiple of 18.")] = 1080,
    seconds: Annotated[float, typer.Option(min=0, help="Duration of one batch.")] = 0.5,
) -> None:
    rng, shape = np.random.default_rng(0), (height * 3 // 2, height * 16 // 9)
    arrays = [rng.integers(256, size=shape, dtype=np.uint8) for _ in range(DISTINCT_FRAMES)]
    rows: dict[str, Callable[..., float]] = {}
    for device in devices or [pt.current_engine().device.id]:
        rows[device] = functools.partial(with_polytape, device, keep=None)
        rows[f"{device}, keep=()"] = functools.partial(with_polytape, device, keep=())
    if "cuda" in (devices or ()) and importlib.util.find_spec("torch"):
        rows["PyTorch eager"] = functools.partial(with_torch, compiled=False)
        rows["PyTorch compiled"] = functools.partial(with_torch, compiled=True)
    print("| Frames a second | Pageable memory | Pinned memory |\n|---|---|---|")
    for name, measure in rows.items():
        pageable, pinned = (measure(arrays, seconds, pinned=x) for x in (False, True))
        print(f"| {name} | {pageable:.0f} | {pinned:.0f} |", flush=True)
    print("\n| A trivial stage on the reference | Microseconds a frame |\n|---|---|")
    print(f"| A tensor op | {stage_cost(lambda x: x.op('addScalar', 1.0), seconds) * 1e6:.1f} |")
    print(f"| A CPU step | {stage_cost(lambda x: x.cpu(np.negative), seconds) * 1e6:.1f} |")


if __name__ == "__main__":
    typer.run(main)
