"""The methods of `Engine` that keep tensors by name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec, as_array, kind
from polytape._base.errors import ArgumentError, DTypeError, TapeError, UnknownNameError
from polytape._runtime.context import DeviceContext
from polytape._tape.contents import State
from polytape._tensor.tensor import ArrayLike, Tensor, call


class NamedTensors:
    """The base class of `Engine` that manages its named tensors."""

    context: DeviceContext

    def load(self, name: str, array: ArrayLike) -> Tensor:
        """Copy an array to the device under a name, and return the tensor.

        A tape that closes over a named tensor finds it by name on any engine, and loads its own
        copy under that name if there is none.

        If the name already has this shape and dtype, its tensor is overwritten, so programs see
        the new data. Otherwise the name gets a new tensor, and programs keep the old one.

        Example:
            >>> with pt.Engine("reference") as engine:
            ...     weight = engine.load("weight", [1.0, 2.0])
            ...     engine.names(), engine.retrieve("weight").tolist()
            (['weight'], [1.0, 2.0])
        """
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a tensor's name must be a non-empty string, not {name!r}")
        named = self.context.named_tensors
        data = as_array(array.detach() if isinstance(array, Tensor) else array)
        old = named.get(name)
        if old is not None and old.spec == (data.shape, data.dtype):
            return old.assign(data)
        named[name] = self.context.new_tensor(name, data)
        return named[name]

    def tensor(self, name: str) -> Tensor:
        """Return the named tensor itself, or raise UnknownNameError."""
        if name not in self.context.named_tensors:
            known = ", ".join(self.names()[:20]) or "none"
            raise UnknownNameError(f"no tensor is called {name!r}; the engine has: {known}")
        return self.context.named_tensors[name]

    def retrieve(self, name: str) -> np.ndarray:
        """Return a host copy of a named tensor."""
        return self.tensor(name).numpy()

    def free(self, name: str) -> None:
        """Forget a name. The memory is freed once no program or variable refers to the tensor."""
        self.tensor(name)  # Raises for an unknown name.
        del self.context.named_tensors[name]

    def names(self) -> list[str]:
        """Return the names in use, in the order in which they were loaded."""
        return list(self.context.named_tensors)

    def init_random(self, name: str, scale: float = 1.0, seed: int = 0) -> None:
        """Fill a named tensor uniformly from [-scale, scale), identically on every backend."""
        tensor = self.tensor(name)
        if kind(tensor.dtype) != "f":
            raise DTypeError(f"init_random fills floats, and {name!r} is {tensor.spec}")
        key_and_counter = (*seed_words(seed), np.zeros((), np.uint32))
        words = [self.context.new_tensor(name, word) for word in key_and_counter]
        uniform = call("uniform", *words, shape=tensor.shape)
        tensor.assign(call("rescale", uniform, offset=-0.5, scale=2 * float(scale)))

    def _bind_state(self, states: Sequence[State]) -> dict[str, Tensor]:
        """Return a tensor for each state of a tape: the named one if shared, else a new one."""
        named, bound = self.context.named_tensors, {}
        for state in states:
            spec = Spec(state.data.shape, state.data.dtype)
            tensor = named.get(state.name) if state.shared else None
            if tensor is None:
                tensor = self.context.new_tensor(state.name, state.data)
            elif tensor.spec != spec:
                raise TapeError(f"the tape needs {state.name!r} as {spec}, and it is {tensor.spec}")
            bound[state.name] = tensor
        named.update({state.name: bound[state.name] for state in states if state.shared})
        return bound


def seed_words(seed: int) -> list[np.ndarray]:
    """Return the low and high 32 bits of a seed."""
    if not isinstance(seed, int | np.integer):
        raise DTypeError(f"a seed is an integer, not {seed!r}")
    return [np.array((int(seed) >> shift) & 0xFFFFFFFF, np.uint32) for shift in (0, 32)]
