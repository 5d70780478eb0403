"""A program that finds its named tensors anew for each run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from polytape._base.errors import ArgumentError, RecordingError
from polytape._engine.program import Program
from polytape._tensor.context import recording


class Procedure:
    """A program with no arguments and no results, which holds none of its named tensors.

    So a cache of these keeps no freed tensor alive, and a name can be freed and loaded again.
    """

    def __init__(self, program: Program) -> None:
        if program._arguments or program._outputs:
            raise ArgumentError("a procedure is made of a program with no arguments and no results")
        self._runner = program._runner
        named, state = self._runner.engine._named, dict(program.state)
        own = {name: tensor for name, tensor in state.items() if named.get(name) is not tensor}
        self._tables, self._names = [own if name in own else named for name in state], list(state)
        self._specs = [tensor.spec for tensor in state.values()]

    def bind(self) -> Callable[[], object] | None:
        """What runs it on the tensors that have the names now; None if their types differ."""
        if recording.get() is not None:
            raise RecordingError("work on named tensors cannot be recorded: run it outside jit")
        try:
            state = list(map(operator.getitem, self._tables, self._names))
        except KeyError:
            return None
        if [tensor.spec for tensor in state] != self._specs:
            return None
        return functools.partial(self._runner.run, (), state, lasting=False)
