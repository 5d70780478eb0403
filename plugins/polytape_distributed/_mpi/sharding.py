"""Shards a step's arguments along the batch axis."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import polytape as pt
from polytape.plugin import shares_data, take_apart
from polytape_distributed._mpi import replicated
from polytape_distributed._mpi.buckets import all_reduce_bucketed
from polytape_distributed._mpi.job import Job, JobError

log = logging.getLogger("polytape")

_SHARD_HINT = "or pass shard=False and give each rank its own data"


class Share(NamedTuple):
    """This rank's number of `rows`, out of the `total` of the global batch."""

    rows: int
    total: int

    def weight(self, mean: bool) -> float:
        """Return this rank's weight in a mean over all rows, or in a sum."""
        return self.rows / self.total if mean else min(self.rows, 1)


class Batch:
    """The arguments to shard: arrays and tensors that have an axis and are not replicated."""

    def __init__(self, arguments: Any) -> None:
        def is_data(x: Any) -> bool:
            if isinstance(x, pt.Tensor):
                return x.ndim > 0 and replicated.id_of(x) is None
            return hasattr(type(x), "__array__") and bool(getattr(x, "shape", ()))

        self._arrays, self._rebuild = take_apart(arguments, is_data)
        lengths = {x.shape[0] for x in self._arrays}
        if not lengths:
            raise pt.ArgumentError(
                "the step got no array to split. Pass it the batch as arrays, which may be inside "
                f"tuples, lists and dicts, {_SHARD_HINT}"
            )
        if len(lengths) > 1 or 0 in lengths:
            shapes = " and ".join(str(tuple(x.shape)) for x in self._arrays)
            raise pt.ShapeError(
                "the step's arrays are split along their first axis, which must have the same "
                f"size above 0 in all of them, but the shapes are {shapes}. Close over the arrays "
                f"that are not part of the batch, {_SHARD_HINT}"
            )
        (self._total,) = lengths
        self.shards: list[Any] = []
        self._rows = slice(0)
        self._original_shards: dict[int, pt.Tensor] = {}

    def split(self, job: Job) -> tuple[Any, Share]:
        """Return the arguments with only this rank's rows. The first ranks get the remainder."""
        per_rank, remainder = divmod(self._total, job.size)
        rows = per_rank + 1 if job.rank < remainder else per_rank
        start = job.rank * per_rank + min(job.rank, remainder)
        # A rank with no rows must still join the collectives, so it computes on the first row with
        # a weight of 0.
        self._rows = slice(start, start + rows)
        self.shards = [x[self._rows if rows else slice(1)] for x in self._arrays]
        self._original_shards = {
            i: x.detach() for i, x in enumerate(self.shards) if isinstance(x, pt.Tensor)
        }
        return self._rebuild(self.shards), Share(rows, self._total)

    @pt.no_grad()
    def write_back(self, job: Job) -> None:
        """Gather the shards that the step modified in place back into the caller's tensors."""
        for i, before in self._original_shards.items():
            shard = self.shards[i]
            if not shares_data(shard, before):
                tensor = self._arrays[i]
                dtype = pt.uint8 if tensor.dtype == pt.bool else tensor.dtype
                whole = pt.zeros_like(tensor, dtype=dtype)
                whole[self._rows] = shard[: self._rows.stop - self._rows.start].astype(dtype)
                (whole,) = all_reduce_bucketed(
                    job, [whole], [1], "an argument that the step wrote to"
                )
                tensor.assign(whole.astype(tensor.dtype))

    def check_same_batch(self, job: Job) -> None:
        """Raise JobError unless all ranks were given the same batch."""
        first, *others = job.gather(
            [replicated.sample(x) for x in self._arrays], "comparing batches"
        )
        for rank, samples in enumerate(others, 1):
            if len(samples) != len(first) or any(map(replicated.differ, samples, first)):
                raise JobError(
                    f"ranks 0 and {rank} were given different batches to split, so rows would be "
                    "repeated or left out. Seed the shuffling or pass its generator to "
                    f"data_parallel, {_SHARD_HINT}"
                )

    def check_layout(self, job: Job, time_first: str | None) -> None:
        """Warn if the batch may be split along time. Where that is certain, the layer raises."""
        second_sizes = {tuple(x.shape[1:2]) for x in self._arrays}
        if time_first and len(second_sizes) == 1 and second_sizes != {()} and job.rank == 0:
            log.warning(
                "the batch is split along its first axis, which is time for a %s without "
                "batch_first=True. Put the batch axis first, %s",
                time_first,
                _SHARD_HINT,
            )
