"""Adds up many tensors over the ranks in a few flat buckets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

import polytape as pt
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.op import mpi_all_reduce

BUCKET_BYTES = 64 << 20


def summed(
    job: Job,
    tensors: Sequence[pt.Tensor],
    weights: Sequence[float],
    what: str,
    bucket_bytes: int = BUCKET_BYTES,
    loss_weight: float = 1.0,
) -> list[pt.Tensor]:
    """Each tensor times this rank's weight for it, added up. Halves travel as float32.

    `loss_weight` is the factor on this rank's loss, which the gradients of the sums need.
    """
    terms = [x.astype(_wide(x.dtype), copy=False) for x in tensors]
    terms = [x if weight == 1 else x * weight for x, weight in zip(terms, weights, strict=True)]
    buckets = _buckets(terms, bucket_bytes)
    # All are packed before the first is sent, so that the device's work stays in one piece.
    packed = [_packed([terms[i] for i in bucket]) for bucket in buckets]
    attrs = {"rank": job.rank, "ranks": job.size, "what": what, "weight": float(loss_weight)}
    sums = [mpi_all_reduce.apply(x, **attrs) for x in packed]
    found = {}
    for bucket, flat in zip(buckets, sums, strict=True):
        ends = itertools.accumulate(tensors[i].size for i in bucket)
        for i, end in zip(bucket, ends, strict=True):
            shape, dtype = tensors[i].spec
            part = flat if len(bucket) == 1 else flat[end - tensors[i].size : end].reshape(shape)
            found[i] = part.astype(dtype, copy=False)
    return [found[i] for i in range(len(tensors))]


def _wide(dtype: np.dtype) -> np.dtype:
    return pt.float32 if dtype.name in ("float16", "bfloat16") else dtype


def _buckets(tensors: Sequence[pt.Tensor], most: int) -> list[list[int]]:
    """Positions of tensors of one dtype and engine. One above the limit has its own bucket."""
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for position, x in enumerate(tensors):
        bucket, size = filling.get(kind := (x.dtype, x.device), ([], 0))
        if not bucket or size + x.spec.nbytes > most:
            buckets.append(bucket := [])
            size = 0
        bucket.append(position)
        filling[kind] = bucket, size + x.spec.nbytes
    return buckets


def _packed(tensors: list[pt.Tensor]) -> pt.Tensor:
    return tensors[0] if len(tensors) == 1 else pt.concat([x.reshape(x.size) for x in tensors])
