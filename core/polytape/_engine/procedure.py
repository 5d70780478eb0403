"""A program that looks up its named tensors for each run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from polytape._base.errors import ArgumentError, RecordingError
from polytape._engine.program import Program
from polytape._runtime.runner import Runner
from polytape._tensor.context import recording


class Procedure:
    """A program without arguments or results that keeps no reference to its named tensors.

    A cache of procedures therefore keeps no freed tensor alive, and a name can be freed and loaded
    again between runs.

    Raises:
        ArgumentError: If the program has arguments or results.
    """

    def __init__(self, program: Program) -> None:
        if program._arguments or program._outputs:
            raise ArgumentError("a procedure is made of a program with no arguments and no results")
        if not isinstance(program._runner, Runner):
            raise ArgumentError("a procedure is made of a program that reads no size from data")
        self._runner = program._runner
        named, state = self._runner.context.named_tensors, dict(program.state)
        own = {name: tensor for name, tensor in state.items() if named.get(name) is not tensor}
        self._names = list(state)
        self._tables = [own if name in own else named for name in state]
        self._specs = [tensor.spec for tensor in state.values()]

    def bind(self) -> Callable[[], object] | None:
        """Return a function that runs the program on the tensors that currently have its names.

        Return None if a name is missing, or has another shape or dtype than it was compiled for.
        """
        if recording.get() is not None:
            raise RecordingError("work on named tensors cannot be recorded: run it outside jit")
        try:
            state = list(map(operator.getitem, self._tables, self._names))
        except KeyError:
            return None
        if [tensor.spec for tensor in state] != self._specs:
            return None
        return functools.partial(self._runner.run, (), state, cache_state=False)
