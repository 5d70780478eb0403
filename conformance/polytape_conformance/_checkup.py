"""Runs the most telling conformance cases for a limited time, in a process that may crash."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import polytape as pt
from polytape_conformance import _suite
from polytape_conformance._harness import DeviceUnderTest

# In order of importance, since a slow device does not reach the end.
_CASES = (
    "engine/transfers",
    "edge/arithmetic-keeps-its-order",
    "edge/computed-nans",
    "op/sum/float32/fused",
    "op/matmul/float32/replayed",
    "op/softmax/float32/fused",
    "op/exp/float32/fused or op/log/float32/fused or op/divide/float32/fused",
    "op/add/int64/fused or op/add/float16/fused or op/add/int8/fused",
    "op/attention/float32/fused",
    "op/argsort/float32/fused or op/cumulative_sum/float32/fused",
    "engine/random-state or engine/replay-keeps or engine/pinned or engine/errors",
    "edge/masked-garbage or edge/indices or edge/nan-in or edge/constants or edge/grid",
    "program/",
    "float32/fused",
)
_PROGRAMS = 8
STEP_SECONDS = 60.0  # A step that takes longer counts as a hang.


@dataclass
class Checkup:
    """What a checkup found.

    Attributes:
        device: The fields of the `DeviceInfo`, or None if the device did not open.
        limits: The fields of its `DeviceSpec`.
        workarounds: The faults that its self-test worked around.
        cases: The outcome of each case that ran.
        error: Why the checkup ended early: the device did not open, crashed or hung.
    """

    device: dict[str, Any] | None = None
    limits: dict[str, Any] | None = None
    workarounds: tuple[str, ...] = ()
    cases: list[_suite.Outcome] = field(default_factory=list)
    error: str | None = None

    @property
    def is_healthy(self) -> bool:
        return self.error is None and all(case.status != "failed" for case in self.cases)


def check(device: str | None, seconds: float) -> Checkup:
    """Open the device and run cases, starting none after so many seconds."""
    checkup, step = Checkup(), "opening the device"
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, receiver:
        worker = context.Process(target=_work, args=(device, time.time() + seconds, cache, sender))
        worker.start()
        sender.close()
        try:
            while receiver.poll(STEP_SECONDS):
                kind, value = receiver.recv()
                if kind == "done":
                    return checkup
                if kind == "step":
                    step = value
                elif kind == "case":
                    checkup.cases.append(value)
                else:
                    setattr(checkup, kind, value)
            checkup.error = f"{step} did not finish in {STEP_SECONDS:.0f} seconds"
        except (EOFError, OSError):
            worker.join()
            checkup.error = f"{step} crashed the process, with exit status {worker.exitcode}"
        finally:
            worker.kill()
            worker.join()
    return checkup


def _work(device: str | None, deadline: float, cache: str, sender: Connection) -> None:
    os.dup2(2, 1)  # What a driver prints must not get into the report.
    try:
        for message in _messages(device, deadline, cache):
            sender.send(message)
    except Exception as error:  # A broken driver may raise anything.
        sender.send(("error", f"{type(error).__name__}: {error}"))
    sender.send(("done", None))


def _default_device() -> str | None:
    """Without a GPU the default runs no kernels, so prefer a software device that does."""
    kinds = {info.kind: info.id for info in reversed(pt.devices())}
    if os.environ.get("POLYTAPE_DEVICE") or kinds.keys() & {"discrete", "integrated"}:
        return None
    return kinds.get("software")


def _messages(device: str | None, deadline: float, cache: str) -> Iterator[tuple[str, Any]]:
    """Yield the name of each step before it starts, and the fields of the `Checkup`."""
    os.environ.setdefault("POLYTAPE_SELF_TEST", "repeat")  # Its outcome replaces the stored one.
    with pt.Engine(device or _default_device()) as engine:
        yield "device", {"id": engine.device.id, **asdict(engine.device)}
        yield "limits", json.loads(engine.limits.to_json())
        yield "workarounds", engine.workarounds
    os.environ["POLYTAPE_CACHE_DIR"] = cache  # No old entry can then be the cause of a failure.
    if os.environ["POLYTAPE_SELF_TEST"] == "repeat":
        del os.environ["POLYTAPE_SELF_TEST"]
    with contextlib.closing(DeviceUnderTest(engine.device.id)) as dut:
        seen: set[str] = set()
        for case in (case for ids in _CASES for case in _suite.cases(ids, _PROGRAMS)):
            if seen and time.time() > deadline:
                break
            if case.id not in seen:
                seen.add(case.id)
                yield "step", f"the case {case.id}"
                yield "case", _suite.run_case(case, dut)
        yield "step", "closing the device"
