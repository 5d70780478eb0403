"""All-reduces many tensors at once, by packing them into a few flat buckets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

import polytape as pt
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.op import mpi_all_reduce

BUCKET_BYTES = 64 << 20


def all_reduce_bucketed(
    job: Job,
    tensors: Sequence[pt.Tensor],
    weights: Sequence[float],
    what: str,
    bucket_bytes: int = BUCKET_BYTES,
    loss_weight: float = 1.0,
) -> list[pt.Tensor]:
    """Return the weighted sum of each tensor over the ranks.

    Each tensor is multiplied by its entry of `weights` first. fp16 and bf16 are sent as float32.
    `what` labels the collective, so that the ranks can check that they are in the same one.
    `loss_weight` is the weight of this rank's loss in the global loss, which the VJP needs.
    """
    terms = [x.astype(_transfer_dtype(x.dtype), copy=False) for x in tensors]
    terms = [x if weight == 1 else x * weight for x, weight in zip(terms, weights, strict=True)]
    buckets = _assign_buckets(terms, bucket_bytes)
    # Packing every bucket before the first all-reduce keeps the device work in one segment.
    packed = [_pack([terms[i] for i in bucket]) for bucket in buckets]
    attrs = {"rank": job.rank, "ranks": job.size, "what": what, "weight": float(loss_weight)}
    sums = [mpi_all_reduce.apply(x, **attrs) for x in packed]
    results = {}
    for bucket, flat in zip(buckets, sums, strict=True):
        ends = itertools.accumulate(tensors[i].size for i in bucket)
        for i, end in zip(bucket, ends, strict=True):
            shape, dtype = tensors[i].spec
            part = flat if len(bucket) == 1 else flat[end - tensors[i].size : end].reshape(shape)
            results[i] = part.astype(dtype, copy=False)
    return [results[i] for i in range(len(tensors))]


def _transfer_dtype(dtype: np.dtype) -> np.dtype:
    return pt.float32 if dtype.name in ("float16", "bfloat16") else dtype


def _assign_buckets(tensors: Sequence[pt.Tensor], max_bytes: int) -> list[list[int]]:
    """Group the tensors' indices into buckets that each have one dtype and one engine.

    A tensor that is larger than `max_bytes` gets a bucket of its own.
    """
    buckets: list[list[int]] = []
    open_buckets: dict[object, tuple[list[int], int]] = {}
    for index, x in enumerate(tensors):
        key = x.dtype, x.device
        bucket, size = open_buckets.get(key, ([], 0))
        if not bucket or size + x.spec.nbytes > max_bytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(index)
        open_buckets[key] = bucket, size + x.spec.nbytes
    return buckets


def _pack(tensors: list[pt.Tensor]) -> pt.Tensor:
    return tensors[0] if len(tensors) == 1 else pt.concat([x.reshape(x.size) for x in tensors])
