"""The model and optimizer state that is replicated on every rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape.plugin import take_apart
from polytape_distributed._mpi import replicated
from polytape_distributed._mpi.job import Job, JobError


class Replica:
    """The parts given to one `data_parallel` call, sorted by kind."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.tensors: list[pt.Tensor] = []
        # The class name of a layer that expects (time, batch, ...), if there is one.
        self.time_first: str | None = None
        self._stateful: list[Any] = []
        self._generators: list[np.random.BitGenerator] = []
        self._norms: dict[int, nn.BatchNorm1d | nn.BatchNorm2d] = {}
        for part in parts:
            self._add(part)
        self.tensors = list({id(x): x for x in self.tensors}.values())
        if not self.tensors:
            raise pt.ArgumentError(
                "data_parallel needs the objects to train, as in @data_parallel(model, optimizer)"
            )

    def _add(self, part: Any) -> None:
        if isinstance(part, pt.Tensor):
            self.tensors.append(part)
        elif isinstance(part, nn.Module):
            self._add([*part.parameters(), *part.buffers()])
            for module in part.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    self._norms[id(module)] = module
                elif getattr(module, "batch_first", True) is False:
                    self.time_first = type(module).__name__
        elif hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            self._stateful.append(part)
            if isinstance(part, optim.Optimizer):
                self._add(list(part.state))
        elif isinstance(part, np.random.Generator):
            self._generators.append(part.bit_generator)
        elif isinstance(part, list | tuple | Iterator | Mapping):
            for item in part.values() if isinstance(part, Mapping) else part:
                self._add(item)
        else:
            raise pt.DTypeError(
                "data_parallel takes modules, optimizers, tensors, NumPy generators and objects "
                "with a state_dict, as in @data_parallel(model, optimizer), not a "
                f"{type(part).__name__}"
            )

    def statistics(self) -> list[pt.Tensor]:
        """Return the running statistics of the batch norms that are in training mode."""
        norms = [norm for norm in self._norms.values() if norm.training]
        return [x for norm in norms for x in (norm.running_mean, norm.running_var) if x is not None]

    def broadcast(self, job: Job, *, random: bool) -> None:
        """Copy rank 0's values to every rank. With `random`, copy its random state too."""
        self._check_same_parts(job)
        for tensor in self.tensors:
            replicated.register(tensor)
        engine, state = self.tensors[0].device, None
        if job.rank == 0:
            state_dicts = [owner.state_dict() for owner in self._stateful]
            generator_states = [generator.state for generator in self._generators]
            state = _to_host(
                [self.tensors, state_dicts, generator_states, pt.random.get_rng_state(engine)]
            )
        state = job.broadcast(state, "receiving the weights")
        if job.rank > 0 and state is not None:
            values, state_dicts, generator_states, rng_state = state
            for tensor, value in zip(self.tensors, values, strict=True):
                tensor.assign(value)
            for owner, received in zip(self._stateful, state_dicts, strict=True):
                owner.load_state_dict(received)
            for generator, received in zip(self._generators, generator_states, strict=True):
                generator.state = received
            if random:
                pt.random.set_rng_state(rng_state, engine)

    def _check_same_parts(self, job: Job) -> None:
        own = [f"{x.name or 'a tensor'} {x.spec}" for x in self.tensors]
        own += [type(x).__name__ for x in (*self._stateful, *self._generators)]
        first, *others = job.gather(own, "starting data_parallel")
        for rank, parts in enumerate(others, 1):
            for part, expected in itertools.zip_longest(parts, first, fillvalue="nothing"):
                if part != expected:
                    raise JobError(
                        f"data_parallel must get the same parts on all ranks, but rank {rank} has "
                        f"{part} where rank 0 has {expected}"
                    )


def _to_host(nested: Any) -> Any:
    tensors, rebuild = take_apart(nested)
    return rebuild(tensor.numpy() for tensor in tensors)
