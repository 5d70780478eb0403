"""The reference backend. It runs each op's NumPy reference, with no compiler involved."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape.plugin import DeviceInfo, Graph, hookimpl, interpret

__all__: list[str] = []
POLYTAPE_API = 1


class ReferenceDevice:
    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return interpret(graph, inputs)


class ReferenceBackend:
    name = "reference"

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(self.name, 0, "NumPy", "host", np.__version__)]

    def open(self, info: DeviceInfo) -> ReferenceDevice:
        return ReferenceDevice()


@hookimpl
def polytape_backends() -> list[ReferenceBackend]:
    return [ReferenceBackend()]
