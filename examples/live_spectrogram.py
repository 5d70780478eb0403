"""A live spectrogram of two audio streams, merged by their timestamps, in the terminal.

Two threads simulate microphones: one produces a steady tone, and the other a frequency sweep.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import polytape as pt
from polytape.console import DeviceOption
from polytape_pipeline import Input, Join, MediaStream, Pipeline, StageBuilder

RATE, BLOCK, COLUMNS = 16_000, 512, 64
SHADES = " .:-=+*#%@"
FLOOR = -60  # Decibels.
WINDOW = np.hanning(BLOCK).astype(np.float32)


class Microphone(MediaStream):
    """Produces int16 blocks in real time. A real microphone would push from a driver callback."""

    def __init__(self, id: str, phase: Callable[[np.ndarray], np.ndarray], blocks: int) -> None:
        super().__init__(id, "audio")
        self._phase, self._blocks, self._stopping = phase, blocks, threading.Event()

    def start_capture(self) -> None:
        self._thread = threading.Thread(target=self._capture, daemon=True)
        self._thread.start()

    def stop_capture(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _capture(self) -> None:
        began = time.monotonic()
        for block in range(self._blocks):
            times = (block * BLOCK + np.arange(BLOCK)) / RATE
            if self._stopping.wait(began + times[-1] - time.monotonic()):
                return
            wave = np.sin(2 * np.pi * self._phase(times))
            self.push((wave * 30_000).astype(np.int16), time=times[0])
        self.end()


def decibels(samples: pt.Tensor) -> pt.Tensor:
    magnitudes = pt.abs(pt.fft.rfft(samples * WINDOW))[: BLOCK // 2] / float(WINDOW.sum() / 2)
    return 20 * pt.log10(pt.maximum(magnitudes, 10 ** (FLOOR / 20)))


def main(
    seconds: Annotated[float, typer.Option(min=0.1)] = 4.0,
    save: Annotated[Path | None, typer.Option(help="Save the spectrogram as .npy.")] = None,
    device: DeviceOption = None,
) -> None:
    blocks = round(seconds * RATE / BLOCK)
    with Pipeline("spectrogram", device=device) as pipeline:
        pipeline.add_stream(Microphone("tone", lambda t: 1000 * t, blocks))
        pipeline.add_stream(
            Microphone("sweep", lambda t: 2000 * t + 2500 * t * t / seconds, blocks)
        )
        pipeline.add_stage(StageBuilder("mix").merge("average").build(), merged=Join())
        spectrum = StageBuilder("spectrum").input(Input.audio()).apply(decibels)
        pipeline.add_stage(spectrum.output(history=blocks).build())

        print(f"{'0 Hz':>12}{f'{RATE // 2} Hz':>{COLUMNS - 4}}")
        for result in pipeline.results():
            loudness = 1 - result.numpy()[-1].reshape(COLUMNS, -1).max(axis=1) / FLOOR
            row = "".join(SHADES[int(min(x, 1) * (len(SHADES) - 1))] for x in loudness)
            print(f"{result.time:5.2f} s {row}", flush=True)
    if save is not None:
        np.save(save, result.numpy())
    print(f"{pipeline.stats().completed} blocks, {pipeline.stats().dropped} dropped")


if __name__ == "__main__":
    typer.run(main)
