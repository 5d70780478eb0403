"""Measures Polytape and its peers in one run: `python -m benchmarks --device D [NAME...]`.

A contender that fails or times out is marked in the tables, and the run continues. The exit status
is 1 if that was Polytape. With --jobs, the autotuners of Polytape and PyTorch share the GPU, and
may choose slower kernels: matmul-f32-odd on WebGPU can then take half as long again. The JSON
records the kernels that Polytape chose.

The ONNX workloads are exported with torch, onnxscript, and transformers or timm. Without those,
they are left out of a full run, and naming one is an error.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.contender import CPU_PEER, PEERS, is_peer
from benchmarks.driver import Driver
from benchmarks.pool import Job, Pool, Result
from benchmarks.probes import PROBES, default_device
from benchmarks.problems import Store
from benchmarks.results import Run
from benchmarks.workloads import WORKLOADS

_NAMES = *WORKLOADS, *PROBES
_HEADINGS = {
    "times": "Microseconds a step",
    "ratios": "Speed as a multiple of the best peer's",
    "others": "Other measurements",
    "commands": "Command buffers",
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_NAMES)}; all by default")
    add("--device", action="append", help="a device for Polytape; can be repeated")
    add("--peers", help=f"'' or some of {','.join((*PEERS, CPU_PEER))}")
    add("--commands", action="store_true", help="also run mlp-train as command buffers")
    add("--jobs", type=int, default=1, help="contenders to prepare at once; each is timed alone")
    add("--timeout", type=float, default=300, help="seconds for one contender on one workload")
    add("--shrink", type=int, default=1, help="divide sizes by up to 128, to try it on a CPU")
    add("--json", type=Path, metavar="FILE")
    add(
        "--problems",
        type=Path,
        metavar="FOLDER",
        help="keep the exports and answers here, and reuse them; empty it if a workload changes",
    )
    options = parser.parse_intermixed_args()
    named = bool(options.names)
    options.names = list(dict.fromkeys(options.names or _NAMES))
    if options.peers is None:
        options.peers = ",".join(p for p in PEERS if _is_installed(p))
    options.peers = list(dict.fromkeys(filter(None, options.peers.split(","))))
    for given, known in ((options.names, _NAMES), (options.peers, (*PEERS, CPU_PEER))):
        unknown = [name for name in given if name not in known]
        if unknown:
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    missing = [peer for peer in options.peers if not _is_installed(peer)]
    if missing:
        parser.error(f"not installed: {', '.join(missing)}")
    if not 1 <= options.shrink <= 128:
        parser.error("--shrink must be from 1 to 128")
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    if options.json and options.json.is_dir():
        parser.error(f"--json writes a file, and {options.json} is a folder")
    if options.problems:
        try:
            options.problems.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--problems needs a folder: {error}")
    lacking = {name: packages for name in options.names if (packages := _missing(name))}
    if lacking:
        needed = ", ".join(sorted({x for found in lacking.values() for x in found}))
        reason = f"install {needed} to run {', '.join(lacking)}"
        if named:
            parser.error(reason)
        print(f"Some workloads are left out: {reason}")
        options.names = [name for name in options.names if name not in lacking]
    return options


def _missing(name: str) -> list[str]:
    workloads = [probe.workload for probe in PROBES[name]] if name in PROBES else [name]
    return [package for x in workloads if x for package in WORKLOADS[x].missing]


def _is_installed(peer: str) -> bool:
    if peer == "onnxruntime":  # Its other wheels have the same module, without the provider.
        return any(importlib.metadata.distributions(name="onnxruntime-webgpu"))
    return importlib.util.find_spec(peer.partition(":")[0]) is not None


def _default_device(timeout: float) -> str:
    """Find the default device in another process, so that this one never opens a driver."""
    found: Result = {}
    Pool(1, timeout).run([Job(default_device, (), found.update)])
    return found.get("device") or sys.exit(found["error"])


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    devices = list(dict.fromkeys(options.device or [_default_device(options.timeout)]))
    host = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    run = Run(devices, options.peers, options.shrink, options.jobs, host)
    contenders = [*(f"polytape:{device}" for device in devices), *options.peers]
    if options.commands:
        contenders += [
            f"commands:{mode}:{device}" for device in devices for mode in tables.COMMAND_MODES
        ]
    print(f"Polytape on {', '.join(devices)}; peers: {', '.join(run.peers) or 'none'}", flush=True)
    with tempfile.TemporaryDirectory(prefix="polytape-benchmarks-") as folder:
        store = Store(options.problems or Path(folder), options.shrink)
        driver = Driver(run, store, Path(folder), options.timeout, options.json)
        driver.measure(options.names, contenders)
    for block, heading in _HEADINGS.items():
        if table := tables.BLOCKS[block]([run]):
            print(f"\n{heading}:\n\n{table}")
    ours = [x for found in run.workloads.values() for who, x in found.items() if not is_peer(who)]
    sys.exit(any("error" in x for x in (*ours, *run.probes.values())))


if __name__ == "__main__":
    main()
