"""Defines a conformance case, and the device under test that it receives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

import polytape as pt
from polytape_conformance._guards import POISON, GuardedDevice

# These limits make a software device run the kernels of a small GPU.
SMALL_GPU: dict[str, Any] = {"cpu": False, "cores": 4}
# These are below any real device's limits, so that small shapes take the paths of large ones.
TINY_GPU: dict[str, Any] = {
    **SMALL_GPU,
    "threads": 32,
    "local_bytes": 2048,
    "grid": 24,
    "bindings": 8,
}


class Mismatch(Exception):
    """The device's result differs from the reference's."""


class DeviceUnderTest:
    """Opens engines on the device under test, and reuses them from case to case."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._engines: dict[object, pt.Engine] = {}
        self._stack = ExitStack()

    def engine(
        self,
        device: str | None = None,
        *,
        guarded: bool = False,
        strict: bool = True,
        **limits: Any,
    ) -> pt.Engine:
        """Return an engine with the given limits overridden.

        A `guarded` engine has guard regions and no memory pool, so that every result is poisoned
        before it is written.
        """
        key = (device, guarded, strict, *limits.items())
        if key not in self._engines:
            options: dict[str, Any] = {"wrap": GuardedDevice, "pool_bytes": 0} if guarded else {}
            opened = pt.Engine(
                device or self.device, strict=strict, tune="off", limits=limits, **options
            )
            self._engines[key] = opened
            self._stack.callback(opened.close)
        return self._engines[key]

    def close(self) -> None:
        self._engines.clear()
        self._stack.close()


Check = Callable[[DeviceUnderTest], None]


@dataclass(frozen=True)
class Case:
    """One conformance test.

    Attributes:
        id: The name in reports, which `-k` matches.
        run: Raises if the device is wrong.
        optional: The case is skipped if the device reports one of these dtypes as unsupported.
    """

    id: str
    run: Check
    optional: frozenset[str] = frozenset()


class Cases(list[Case]):
    """A list that is also a decorator: it adds a function as the case `PREFIX/function-name`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __call__(self, run: Check) -> Check:
        return self.needing()(run)

    def needing(self, *dtypes: str) -> Callable[[Check], Check]:
        def decorate(run: Check) -> Check:
            name = run.__name__.replace("_", "-")
            self.append(Case(f"{self._prefix}/{name}", run, frozenset(dtypes)))
            return run

        return decorate


def kernel_dtypes(engine: pt.Engine) -> frozenset[str]:
    """Return the device's own dtypes, and those that the compiler emulates if they are missing."""
    return engine.limits.dtypes | {"int64", "uint64"}


def poison_pool(engine: pt.Engine, sizes: Iterable[int]) -> None:
    """Fill the memory pool with NaN, to reveal elements that no kernel writes."""
    # All of them must be alive at once, or the pool would hand out the same buffer again.
    tensors = [pt.asarray(np.full(size, POISON, np.uint8), device=engine) for size in sizes]
    tensors.clear()
