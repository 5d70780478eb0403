"""The tensors of which every rank should hold the same copy, and a check that they do."""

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

_SAMPLE = 256  # Elements of each tensor.
# Far above what backends part by, which round an update each in their own way.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1
_PARTED = (
    "rank %d's copies have parted from rank 0's: %s. All ranks must change the parts alike: set "
    "learning rates and load weights on each, step the optimizer only after a backward() outside "
    "no_sync, and all_reduce what is written from a rank's own rows"
)

_numbers = itertools.count()
_known: dict[int, tuple[int, weakref.ref[pt.Tensor]]] = {}
_warned: set[int] = set()


def add(tensor: pt.Tensor) -> None:
    """The ranks add the same tensors in the same order, and so agree on their numbers."""
    if (key := id(tensor)) not in _known:
        _known[key] = next(_numbers), weakref.ref(tensor, functools.partial(_known.pop, key))


def number(tensor: pt.Tensor) -> int | None:
    """None unless it has been added."""
    return _known.get(id(stands_for(tensor)), (None,))[0]


def compare(job: Job, tensors: Iterable[pt.Tensor] | None = None) -> None:
    """Compare the copies with rank 0's: these during training, or by default all at the end.

    A trained tensor that differs during training is an error, and any other a single warning.
    """
    alive = (reference() for _, reference in list(_known.values()))
    chosen = {number(x): x for x in (alive if tensors is None else tensors) if x is not None}
    samples = {}
    for key, tensor in chosen.items():
        with contextlib.suppress(pt.DeviceError):  # Its engine may be closed.
            samples[key] = sample(tensor)
    first = job.broadcast(samples, "comparing the weights")
    parted = [
        key
        for key, own in samples.items()
        if key is not None and key in first and differ(own, first[key])
    ]
    if tensors is not None:
        trained = _listed([chosen[key] for key in parted if chosen[key].requires_grad])
        for rank, listed in enumerate(job.gather(trained, "comparing the weights")):
            if listed:
                raise JobError(_PARTED % (rank, listed))
    if parted := [key for key in parted if key not in _warned]:
        _warned.update(parted)
        log.warning(_PARTED, job.rank, _listed([chosen[key] for key in parted]))


class Sample(NamedTuple):
    """Some elements of an array, and by what share of their norm two copies may differ."""

    elements: np.ndarray
    tolerance: float


def sample(x: Any) -> Sample:
    array = x.numpy() if isinstance(x, pt.Tensor) else np.asarray(x)
    elements, dtype = array.flat[:: array.size // _SAMPLE + 1], array.dtype
    if dtype.kind in "bui":
        return Sample(elements.astype(np.complex128), 0)
    if dtype.kind in "OSUMm":  # No numbers, such as a column of names.
        return Sample(np.empty(0), 0)
    tolerance = _HALF_TOLERANCE if dtype.itemsize < 4 else _TOLERANCE
    return Sample(elements.astype(np.complex128), tolerance)


def differ(own: Sample, other: Sample) -> bool:
    a, b = own.elements, other.elements
    if a.shape != b.shape:
        return True
    finite = np.isfinite(a) & np.isfinite(b)
    return bool(np.linalg.norm(a[finite] - b[finite]) > own.tolerance * np.linalg.norm(a[finite]))


def _listed(tensors: list[pt.Tensor]) -> str:
    if not tensors:
        return ""
    more = f" and {len(tensors) - 1} more" * (len(tensors) > 1)
    return f"{tensors[0].name or 'a tensor'} ({tensors[0].spec}){more}"
