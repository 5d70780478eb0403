"""Measures a model's size and perplexity in each format: `python -m benchmarks.quantization`."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

import polytape as pt
import polytape_models
from polytape.console import DeviceOption
from polytape.nn import functional as F

FORMATS = None, "float16", "int8", "fp8", "int4", "fp4"
WINDOW = 1024


class Measured(NamedTuple):
    """The device memory of the loaded model, and its perplexity."""

    device_bytes: int
    perplexity: float


def windows(model: str, text: str, count: int) -> np.ndarray:
    """Tokenize the text with each paragraph on one line, and return `count` disjoint windows."""
    paragraphs = (" ".join(part.split()) for part in re.split(r"\n\s*\n", text.strip()))
    tokens = polytape_models.Tokenizer(model).encode("\n\n".join(paragraphs))
    if len(tokens) < count * WINDOW:
        raise typer.BadParameter(f"the text has {len(tokens)} tokens, but needs {count * WINDOW}")
    return np.array(tokens[: count * WINDOW], np.int32).reshape(count, WINDOW)


def measure(model: str, format: str | None, rows: np.ndarray, device: str | None) -> Measured:
    with pt.Engine(device, strict=True) as engine:
        network = polytape_models.load(model, quantize=format)
        size = engine.memory().live_bytes
        loss = pt.jit(lambda row: F.cross_entropy(network(row)[:-1], row[1:]))
        return Measured(size, math.exp(np.mean([loss(row).item() for row in rows])))


def main(
    text: Annotated[Path, typer.Argument(help="A plain text file.")],
    model: str = "openai-community/gpt2",
    count: Annotated[int, typer.Option("--windows", min=1)] = 8,
    device: DeviceOption = None,
) -> None:
    rows, plain = windows(model, text.read_text(encoding="utf-8"), count), None
    print("| Format | Device memory | Of float32's | Perplexity | Change |\n|---|---|---|---|---|")
    for format in FORMATS:
        size, perplexity = found = measure(model, format, rows, device)
        plain = plain or found
        print(
            f"| {format or 'float32'} | {size / 2**20:.1f} MiB | {size / plain.device_bytes:.1%} "
            f"| {perplexity:.2f} | {perplexity / plain.perplexity - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
