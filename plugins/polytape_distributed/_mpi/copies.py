"""The tensors of which every rank should hold the same copy, and a check that they do."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Iterable

import numpy as np

import polytape as pt
from polytape.plugin import stands_for
from polytape_distributed._mpi.job import Job

log = logging.getLogger("polytape")

_SAMPLE = 256  # Elements of each tensor.
# Far above what backends part by, which round an update each in their own way.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1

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
    """Warn, once for each, of tensors that differ from rank 0's. By default, all are compared."""
    alive = (reference() for _, reference in list(_known.values()))
    chosen = {number(x): x for x in (alive if tensors is None else tensors) if x is not None}
    samples = {}
    for key, tensor in chosen.items():
        with contextlib.suppress(pt.DeviceError):  # Its engine may be closed.
            flat = tensor.numpy().reshape(-1)
            samples[key] = flat[:: flat.size // _SAMPLE + 1].astype(np.complex128)
    first = job.broadcast(samples, "comparing the weights")
    parted = [
        key
        for key, own in samples.items()
        if key is not None and key in first and key not in _warned
        if _differ(own, first[key], chosen[key].dtype)
    ]
    if parted:
        _warned.update(parted)
        log.warning(
            "rank %d's copies have parted from rank 0's: %s. All ranks must change the parts "
            "alike: set learning rates and load weights on each, step the optimizer only after a "
            "backward() outside no_sync, and all_reduce what is written from a rank's own rows",
            job.rank,
            _listed([chosen[key] for key in parted]),
        )


def _differ(own: np.ndarray, first: np.ndarray, dtype: np.dtype) -> bool:
    tolerance = 0 if dtype.kind in "bui" else _HALF_TOLERANCE if dtype.itemsize < 4 else _TOLERANCE
    finite = np.isfinite(own) & np.isfinite(first)
    return bool(
        np.linalg.norm(own[finite] - first[finite]) > tolerance * np.linalg.norm(own[finite])
    )


def _listed(tensors: list[pt.Tensor]) -> str:
    more = f" and {len(tensors) - 1} more" * (len(tensors) > 1)
    return f"{tensors[0].name or 'a tensor'} ({tensors[0].spec}){more}"
