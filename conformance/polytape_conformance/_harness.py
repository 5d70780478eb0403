"""What a case is, and the engines that it gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

import polytape as pt
from polytape_conformance._guards import POISON, Guarded

# Limits under which a software device runs the kernels that a small GPU would.
AS_GPU: dict[str, Any] = {"cpu": False, "cores": 4}
# Less than any real device has, so that small shapes reach what large ones would.
TIGHT: dict[str, Any] = {**AS_GPU, "threads": 32, "local_bytes": 2048, "grid": 24, "bindings": 8}


class Mismatch(Exception):
    """The device gave another answer than the reference."""


class Subject:
    """The device under test. Its engines are strict, and last from case to case."""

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
        """An engine with these limits overridden.

        A `guarded` one has guard regions, and reuses no memory, so every result starts as poison.
        """
        key = (device, guarded, strict, *limits.items())
        if key not in self._engines:
            options: dict[str, Any] = {"wrap": Guarded, "pool_bytes": 0} if guarded else {}
            opened = pt.Engine(
                device or self.device, strict=strict, tune="off", limits=limits, **options
            )
            self._engines[key] = opened
            self._stack.callback(opened.close)
        return self._engines[key]

    def close(self) -> None:
        self._engines.clear()
        self._stack.close()


Check = Callable[[Subject], None]


@dataclass(frozen=True)
class Case:
    """`run` raises if the device is wrong. A device may refuse the `optional` dtypes by name."""

    id: str
    run: Check
    optional: frozenset[str] = frozenset()


class Cases(list[Case]):
    """As a decorator, makes a case of a function, with an id from the prefix and its name."""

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


def soil(engine: pt.Engine, sizes: Iterable[int]) -> None:
    """Leave NaN in the pool, where an element that no kernel writes will show."""
    for _ in [pt.asarray(np.full(size, POISON, np.uint8), device=engine) for size in sizes]:
        pass
