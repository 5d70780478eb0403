"""Measures what averaging gradients adds to a step: `mpiexec -n 2 python -m benchmarks.all_reduce`.

The step has a model's parameter shapes and little other work. A figure is the difference between
its median times with and without `data_parallel`.
"""

from __future__ import annotations

import importlib.util
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import polytape as pt
from polytape import nn, optim
from polytape_distributed import mpi
from polytape_models import GPT2, GPT2Config, ResNet, ResNetConfig

BATCHES, RATE = 7, 0.01
Work = Callable[[], object]
MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 10)),
    "resnet18": lambda: nn.utils.skip_init(ResNet, ResNetConfig()),
    "gpt2": lambda: nn.utils.skip_init(GPT2, GPT2Config()),
}


def timed(work: Work, wait: Work, seconds: float) -> float:
    """Return the median time of a call, over batches that each take about `seconds` on rank 0."""

    def batch(count: int) -> float:
        mpi.barrier()
        began = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        return (time.perf_counter() - began) / count

    batch(1)
    count = mpi.broadcast(max(round(seconds / batch(2)), 1))
    return statistics.median(batch(count) for _ in range(BATCHES))


def with_polytape(arrays: list[np.ndarray], seconds: float) -> float:
    """Return the seconds that `data_parallel` adds to a step."""
    weights = [nn.Parameter(x) for x in arrays]
    optimizer = optim.SGD(weights, lr=RATE)

    @pt.jit(tune="off")
    def step(scale: pt.Tensor) -> pt.Tensor:
        optimizer.zero_grad()
        loss = pt.stack([(w * w).sum() for w in weights]).sum() * scale
        loss.backward()
        optimizer.step()
        return loss

    scale = pt.asarray(mpi.rank / 64)
    parallel = mpi.data_parallel(optimizer, shard=False)(step)
    parallel(scale)
    for weight, start in zip(weights, arrays, strict=True):
        np.testing.assert_allclose(weight.numpy(), start * (1 - RATE * (mpi.size - 1) / 64), 1e-6)
    wait = scale.device.synchronize
    return timed(lambda: parallel(scale), wait, seconds) - timed(lambda: step(scale), wait, seconds)


def with_torch(arrays: list[np.ndarray], seconds: float, device: str) -> float:
    """Measure DistributedDataParallel over Gloo. NCCL needs a GPU for each rank."""
    import torch

    def forward(scale: Any) -> Any:
        return torch.stack([(w * w).sum() for w in model.parameters()]).sum() * scale

    def step(module: Any) -> None:
        optimizer.zero_grad()
        module(scale).backward()
        optimizer.step()

    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(torch.tensor(x, device=device) for x in arrays)
    model.forward = forward
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    scale = torch.tensor(mpi.rank / 64, device=device)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    alone = timed(lambda: step(model), wait, seconds)
    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return timed(lambda: step(parallel), wait, seconds) - alone


def start_torch(folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch.distributed

    rendezvous = mpi.broadcast((folder / "gloo").as_uri())
    torch.distributed.init_process_group("gloo", rendezvous, rank=mpi.rank, world_size=mpi.size)


def print_once(line: str) -> None:
    if mpi.rank == 0:
        print(line, flush=True)


def main(
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(MODELS))] = None,
    devices: Annotated[list[str] | None, typer.Option("--device")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Duration of one batch.")] = 0.1,
    peer: Annotated[bool, typer.Option(help="Measure PyTorch too, if it is installed.")] = True,
) -> None:
    peer = peer and importlib.util.find_spec("torch") is not None
    with tempfile.TemporaryDirectory() as folder:
        if peer:
            start_torch(Path(folder))
        print_once("| Milliseconds | MB | Ranks | Added to a step |\n|---|---|---|---|")
        for name in models or MODELS:
            with pt.Engine("reference"):
                shapes = [x.shape for x in MODELS[name]().parameters()]
            rng, count = np.random.default_rng(0), sum(map(math.prod, shapes))
            arrays = [rng.random(shape, np.float32) for shape in shapes]
            size = f"{count * 4e-6:.1f} | {mpi.size}"
            for device in devices or [pt.current_engine().device.id]:
                with pt.Engine(device, strict=True):
                    added = with_polytape(arrays, seconds)
                print_once(f"| {name} on {device} | {size} | {added * 1e3:.3g} |")
            if peer:
                added = with_torch(arrays, seconds, "cuda" if "cuda" in (devices or ()) else "cpu")
                print_once(f"| {name} in PyTorch | {size} | {added * 1e3:.3g} |")


if __name__ == "__main__":
    typer.run(main)
