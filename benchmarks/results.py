"""The results of a run, as they are stored in JSON."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contender import is_peer
from benchmarks.pool import Result
from benchmarks.workloads import WORKLOADS

_BACKEND_LABELS = {"cuda": "CUDA", "webgpu": "WebGPU", "opencl": "OpenCL"}
_PEER_LABELS = {
    "torch:eager": "PyTorch eager",
    "torch:compiled": "PyTorch compiled",
    "torch:cpu": "PyTorch eager on the CPU",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime on WebGPU",
}


@dataclass
class Run:
    """One run. `workloads` is keyed by name, then by contender."""

    devices: list[str]
    peers: list[str]
    shrink: int = 1
    jobs: int = 1
    host: str = ""
    finished: bool = False
    workloads: dict[str, dict[str, Result]] = field(default_factory=dict)
    probes: dict[str, Result] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Run:
        return cls(**json.loads(path.read_text(encoding="utf-8")))

    def write(self, path: Path) -> None:
        """Write the file atomically, because the run may be killed at any time."""
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    def ours(self, name: str, device: str) -> Result:
        """Return Polytape's result, which is empty if the workload was not run."""
        return self.workloads.get(name, {}).get(f"polytape:{device}", {})

    def peer(self, name: str, peer: str) -> Result:
        """Return a peer's result with the fastest of its settings."""
        found = self.workloads.get(WORKLOADS[name].peers_of or name, {})
        tried = [x for who, x in found.items() if is_peer(who) and f"{who}:".startswith(f"{peer}:")]
        return min(tried, key=lambda x: x.get("microseconds", float("inf")), default={})

    def best_peer(self, name: str, on_cpu: bool) -> str | None:
        results = {peer: self.peer(name, peer) for peer in self.peers}
        times = {
            peer: result["microseconds"]
            for peer, result in results.items()
            if "microseconds" in result and result["on_cpu"] == on_cpu
        }
        return min(times, key=times.__getitem__, default=None)

    def speed(self, name: str, device: str) -> float | None:
        """Return Polytape's speedup over the fastest peer on the same kind of processor."""
        ours = self.ours(name, device)
        best = self.best_peer(name, ours["on_cpu"]) if "microseconds" in ours else None
        return self.peer(name, best)["microseconds"] / ours["microseconds"] if best else None

    def names(self) -> list[str]:
        """Return the workloads that were run, the real models first."""
        return [name for name in WORKLOADS if name in self.workloads]

    def compared(self) -> list[str]:
        """Return the workloads that at least one peer ran too."""
        return [name for name in self.names() if any(self.peer(name, p) for p in self.peers)]


def with_headings(names: Iterable[str]) -> list[str]:
    """Put the title of each group before its workloads, unless there is only one group."""
    groups = [(g, list(x)) for g, x in itertools.groupby(names, lambda name: WORKLOADS[name].group)]
    if len(groups) == 1:
        return groups[0][1]
    return [row for group, members in groups for row in (group, *members)]


def backend(device: str) -> str:
    return device.partition(":")[0]


def label(run: Run, device_or_peer: str) -> str:
    """Return a column title. A device is titled by its backend, unless that is ambiguous."""
    name = backend(device_or_peer)
    if [backend(device) for device in run.devices].count(name) == 1:
        return _BACKEND_LABELS.get(name, name)
    return _PEER_LABELS.get(device_or_peer, device_or_peer)
