"""`polytape demo`: trains on one device, then resumes from the saved tape on every device."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

import polytape as pt
from polytape import nn, optim
from polytape.console import DeviceOption, JsonOption, print_json, print_table
from polytape.nn import functional as F
from polytape.plugin import DeviceInfo
from polytape_models.digits import Digits, batches, load_digits

_TOLERANCE = 1e-4  # The allowed difference between two devices' losses during one epoch.


class _Classifier:
    """A small MLP with its optimizer, on the current engine."""

    def __init__(self, seed: int) -> None:
        pt.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.optimizer = optim.AdamW(self.model.parameters(), lr=1e-2)

    @pt.jit
    def step(self, images: pt.Tensor, labels: pt.Tensor) -> pt.Tensor:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(images), labels, label_smoothing=0.1)
        loss.backward()
        self.optimizer.step()
        return loss

    @pt.jit
    @pt.no_grad()
    def accuracy(self, images: pt.Tensor, labels: pt.Tensor) -> pt.Tensor:
        return (self.model(images).argmax(1) == labels).mean()


def demo(
    device: DeviceOption = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training images.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the split, weights and shuffle.")] = 0,
    tape: Annotated[Path, typer.Option(help="Where to save the step.")] = Path("digits.tape"),
    as_json: JsonOption = False,
) -> None:
    """Train a classifier of handwritten digits, save its tape, and replay that on every device."""
    (train, held_out), rng = load_digits(seed), np.random.default_rng(seed)
    with pt.Engine(device) as engine, Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Training on {engine.device.id}", total=epochs)
        classifier = _Classifier(seed)
        for epoch in range(epochs):
            classifier.optimizer.param_groups[0]["lr"] = 1e-2 * (1 - epoch / epochs)
            for batch in batches(train, rng):
                classifier.step(*batch)
            progress.advance(task)
        accuracy = classifier.accuracy(*held_out).item()
        classifier.step.tape(*batch).save(tape)
        next_epoch = list(batches(train, rng))
        expected = np.array([classifier.step(*batch).item() for batch in next_epoch])
    if not as_json:
        count = len(held_out.labels)
        typer.echo(f"Accuracy on {count} held-out images: {accuracy:.1%}, on {engine.device}")
        typer.echo(f"Saved {tape}. Each device now resumes from it for {len(next_epoch)} steps:\n")

    infos = sorted(pt.devices(), key=lambda info: info != engine.device)
    table = [_replay(info, tape, next_epoch, expected) for info in infos]
    if as_json:
        print_json(
            {"device": engine.device.id, "accuracy": accuracy, "tape": str(tape), "table": table}
        )
    else:
        columns = ("device", "name", "agrees", "loss differs by", "compile s", "step µs")
        print_table(columns, map(_cells, table))
    if wrong := [row["device"] for row in table if row["agrees"] is False]:
        raise pt.DeviceError(f"the losses on {', '.join(wrong)} differ by more than {_TOLERANCE}")


def _replay(
    info: DeviceInfo, tape: Path, next_epoch: list[Digits], expected: np.ndarray
) -> dict[str, Any]:
    row: dict[str, Any] = {"device": info.id, "name": info.name, "agrees": None}
    try:
        with pt.Engine(info) as engine:
            start = time.perf_counter()
            step = engine.compile(pt.load(tape))
            row["compile_seconds"] = time.perf_counter() - start
            difference = float(
                np.abs([step(*batch).item() for batch in next_epoch] - expected).max()
            )
            row["agrees"] = difference <= _TOLERANCE
            row["max_difference"] = difference if np.isfinite(difference) else None

            images, labels = map(pt.asarray, next_epoch[0])
            for _ in range(2):  # The first round warms up.
                start = time.perf_counter()
                for _ in next_epoch:
                    step(images, labels)
                engine.synchronize()
            row["step_microseconds"] = (time.perf_counter() - start) / len(next_epoch) * 1e6
    except pt.PolytapeError as error:
        row["error"] = str(error)
    return row


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    if "error" in row:
        return row["device"], row["name"], f"did not run: {row['error']}"
    difference = "NaN" if row["max_difference"] is None else f"{row['max_difference']:.1e}"
    times = f"{row['compile_seconds']:.2f}", f"{row['step_microseconds']:.0f}"
    return row["device"], row["name"], "yes" if row["agrees"] else "NO", difference, *times
