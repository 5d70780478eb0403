"""Splits the batch among a step's arguments into each rank's rows."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import polytape as pt
from polytape.plugin import shares_data, take_apart
from polytape_distributed._mpi import copies
from polytape_distributed._mpi.buckets import summed
from polytape_distributed._mpi.job import Job, JobError

log = logging.getLogger("polytape")

_OTHERWISE = "or pass shard=False and give each rank its own data"


class Share(NamedTuple):
    """This rank has so many `rows` of the `total`."""

    rows: int
    total: int

    def weight(self, mean: bool) -> float:
        """Of its term in a mean over all rows, or in a sum."""
        return self.rows / self.total if mean else min(self.rows, 1)


class Batch:
    """The arrays and tensors in `arguments` that have an axis and belong to no model."""

    def __init__(self, arguments: Any) -> None:
        def is_data(x: Any) -> bool:
            if isinstance(x, pt.Tensor):
                return x.ndim > 0 and copies.number(x) is None
            return hasattr(type(x), "__array__") and bool(getattr(x, "shape", ()))

        self._arrays, self._rebuild = take_apart(arguments, is_data)
        lengths = {x.shape[0] for x in self._arrays}
        if not lengths:
            raise pt.ArgumentError(
                "the step got no array to split: pass it the batch, as arrays or in tuples, lists "
                f"and dicts, {_OTHERWISE}"
            )
        if len(lengths) > 1 or 0 in lengths:
            shapes = " and ".join(str(tuple(x.shape)) for x in self._arrays)
            raise pt.ShapeError(
                f"the step's arrays are split on their first axis, which must have one size above "
                f"0, and got {shapes}: close over those that are not of the batch, {_OTHERWISE}"
            )
        (self._total,) = lengths
        self.shards: list[Any] = []
        self._rows = slice(0)
        self._unwritten: dict[int, pt.Tensor] = {}

    def split(self, job: Job) -> tuple[Any, Share]:
        """The arguments with this rank's rows. The first ranks get those that are left over."""
        each, left = divmod(self._total, job.size)
        rows, start = each + (job.rank < left), job.rank * each + min(job.rank, left)
        # With no rows it must still take part, so it works on one that counts for nothing.
        self._rows = slice(start, start + rows)
        self.shards = [x[self._rows if rows else slice(1)] for x in self._arrays]
        self._unwritten = {
            i: x.detach() for i, x in enumerate(self.shards) if isinstance(x, pt.Tensor)
        }
        return self._rebuild(self.shards), Share(rows, self._total)

    @pt.no_grad()
    def write_back(self, job: Job) -> None:
        """Give a tensor whose shards the step wrote to the new rows of all the ranks."""
        for i, before in self._unwritten.items():
            if not shares_data(shard := self.shards[i], before):
                tensor = self._arrays[i]
                dtype = pt.uint8 if tensor.dtype == pt.bool else tensor.dtype
                whole = pt.zeros_like(tensor, dtype=dtype)
                whole[self._rows] = shard[: self._rows.stop - self._rows.start].astype(dtype)
                (whole,) = summed(job, [whole], [1], "an argument that the step wrote to")
                tensor.assign(whole.astype(tensor.dtype))

    def check_alike(self, job: Job) -> None:
        """Raise unless the ranks split one and the same batch."""
        first, *others = job.gather([copies.sample(x) for x in self._arrays], "comparing batches")
        for rank, samples in enumerate(others, 1):
            if len(samples) != len(first) or any(map(copies.differ, samples, first)):
                raise JobError(
                    f"the ranks 0 and {rank} were given different batches to split, so rows would "
                    "be repeated or left out: seed the shuffling or hand its generator to "
                    f"data_parallel, {_OTHERWISE}"
                )

    def check_layout(self, job: Job, time_first: str | None) -> None:
        """Warn if the batch may be split along time. The layers refuse it where that is certain."""
        seconds = {tuple(x.shape[1:2]) for x in self._arrays}
        if time_first and len(seconds) == 1 and seconds != {()} and job.rank == 0:
            log.warning(
                "the batch is split on its first axis, which for a %s without batch_first=True is "
                "time: put the batch's axis first, %s",
                time_first,
                _OTHERWISE,
            )
