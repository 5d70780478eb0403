"""The tensors that an engine keeps by name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec, as_array, kind
from polytape._base.errors import ArgumentError, DTypeError, TapeError, UnknownNameError
from polytape._tape.contents import State
from polytape._tensor.context import Executor
from polytape._tensor.methods import call
from polytape._tensor.tensor import ArrayLike, Tensor


class NamedTensors(Executor):
    """A tape that closes over one of these finds it again by its name, on any engine."""

    def __init__(self) -> None:
        self._named: dict[str, Tensor] = {}

    def load(self, name: str, array: ArrayLike) -> Tensor:
        """Keep a copy of the array under a name. With the same type, programs see the new data."""
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a tensor's name is a string that is not empty, not {name!r}")
        array = array.detach() if isinstance(array, Tensor) else array
        data, old = as_array(array), self._named.get(name)
        if old is not None and old.spec == (data.shape, data.dtype):
            return old.assign(data)
        self._named[name] = self._tensor(name, data)
        return self._named[name]

    def tensor(self, name: str) -> Tensor:
        """The named tensor itself."""
        if name not in self._named:
            known = ", ".join(self.names()[:20]) or "none"
            raise UnknownNameError(f"no tensor is called {name!r}; the engine has: {known}")
        return self._named[name]

    def retrieve(self, name: str) -> np.ndarray:
        """A host copy of a named tensor."""
        return self.tensor(name).numpy()

    def free(self, name: str) -> None:
        """Forget a name. The memory is freed once no program or variable holds the tensor."""
        self.tensor(name)
        del self._named[name]

    def names(self) -> list[str]:
        """The names in use, in the order of their loading."""
        return list(self._named)

    def init_random(self, name: str, scale: float = 1.0, seed: int = 0) -> None:
        """Fill a named tensor uniformly in [-scale, scale), the same on every backend."""
        tensor = self.tensor(name)
        if kind(tensor.dtype) != "f":
            raise DTypeError(f"init_random fills floats, and {name!r} is {tensor.spec}")
        words = [self._tensor(name, word) for word in (*seed_words(seed), np.zeros((), np.uint32))]
        drawn = call("uniform", *words, shape=tensor.shape)
        tensor.assign(call("rescale", drawn, offset=-0.5, scale=2 * float(scale)))

    def _tensor(self, name: str, data: np.ndarray) -> Tensor:
        tensor = Tensor(Spec(data.shape, data.dtype), self._upload(data))
        tensor.name = name
        return tensor

    def _bind(self, states: Sequence[State]) -> dict[str, Tensor]:
        """A tensor for each state of a tape: the named one if it is shared, else a new one."""
        bound = {}
        for state in states:
            spec = Spec(state.data.shape, state.data.dtype)
            tensor = self._named.get(state.name) if state.shared else None
            if tensor is not None and tensor.spec != spec:
                raise TapeError(f"the tape needs {state.name!r} as {spec}, and it is {tensor.spec}")
            bound[state.name] = self._tensor(state.name, state.data) if tensor is None else tensor
        self._named.update({state.name: bound[state.name] for state in states if state.shared})
        return bound


def seed_words(seed: int) -> list[np.ndarray]:
    """The low and high 32 bits of a seed."""
    if not isinstance(seed, int | np.integer):
        raise DTypeError(f"a seed is an integer, not {seed!r}")
    return [np.array((int(seed) >> shift) & 0xFFFFFFFF, np.uint32) for shift in (0, 32)]
