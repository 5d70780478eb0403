"""Tracks the tensors that are replicated on every rank, and checks that they do not diverge."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape.plugin import stands_for
from polytape_distributed._mpi.job import Job, JobError

log = logging.getLogger("polytape")

_SAMPLE_SIZE = 256  # How many elements of each tensor are compared.
# Far above the drift between backends, each of which rounds an update in its own way.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1
_DIVERGED = (
    "rank %d's replicas have diverged from rank 0's: %s. All ranks must update their replicas in "
    "the same way: set learning rates and load weights on every rank, step the optimizer only "
    "after a backward() outside no_sync, and all_reduce anything computed from a rank's own rows"
)

_next_id = itertools.count()
_registry: dict[int, tuple[int, weakref.ref[pt.Tensor]]] = {}
_warned: set[int] = set()


def register(tensor: pt.Tensor) -> None:
    """Give a tensor an id. All ranks register in the same order, so their ids agree."""
    if (key := id(tensor)) not in _registry:
        _registry[key] = next(_next_id), weakref.ref(tensor, functools.partial(_registry.pop, key))


def id_of(tensor: pt.Tensor) -> int | None:
    """Return the id of a registered tensor, or None."""
    return _registry.get(id(stands_for(tensor)), (None,))[0]


def compare(job: Job, tensors: Iterable[pt.Tensor] | None = None) -> None:
    """Compare replicas with rank 0's: `tensors` during training, or all of them at exit.

    During training, a trainable tensor that differs raises JobError. Any other difference is logged
    once as a warning.
    """
    alive = (reference() for _, reference in list(_registry.values()))
    chosen = {id_of(x): x for x in (alive if tensors is None else tensors) if x is not None}
    samples = {}
    for key, tensor in chosen.items():
        with contextlib.suppress(pt.DeviceError):  # Its engine may be closed.
            samples[key] = sample(tensor)
    rank0_samples = job.broadcast(samples, "comparing the weights")
    diverged = [
        key
        for key, own in samples.items()
        if key is not None and key in rank0_samples and differ(own, rank0_samples[key])
    ]
    if tensors is not None:
        trained = _describe([chosen[key] for key in diverged if chosen[key].requires_grad])
        for rank, description in enumerate(job.gather(trained, "comparing the weights")):
            if description:
                raise JobError(_DIVERGED % (rank, description))
    diverged = [key for key in diverged if key not in _warned]
    if diverged:
        _warned.update(diverged)
        log.warning(_DIVERGED, job.rank, _describe([chosen[key] for key in diverged]))


class Sample(NamedTuple):
    """Some elements of an array, and the relative error by which two replicas may differ."""

    elements: np.ndarray
    tolerance: float


def sample(x: Any) -> Sample:
    array = x.numpy() if isinstance(x, pt.Tensor) else np.asarray(x)
    elements, dtype = array.flat[:: array.size // _SAMPLE_SIZE + 1], array.dtype
    if dtype.kind in "bui":
        return Sample(elements.astype(np.complex128), 0)
    if dtype.kind in "OSUMm":  # Not numeric, such as a column of names.
        return Sample(np.empty(0), 0)
    tolerance = _HALF_TOLERANCE if dtype.itemsize < 4 else _TOLERANCE
    return Sample(elements.astype(np.complex128), tolerance)


def differ(own: Sample, other: Sample) -> bool:
    a, b = own.elements, other.elements
    if a.shape != b.shape:
        return True
    finite = np.isfinite(a) & np.isfinite(b)
    return bool(np.linalg.norm(a[finite] - b[finite]) > own.tolerance * np.linalg.norm(a[finite]))


def _describe(tensors: list[pt.Tensor]) -> str:
    if not tensors:
        return ""
    more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
    return f"{tensors[0].name or 'a tensor'} ({tensors[0].spec}){more}"
