"""The closure variables and globals through which a function reaches tensors."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from typing import Any

from polytape._base.errors import RecordingError
from polytape._tensor.tensor import Tensor


class Bindings:
    """A recording holds these tensors by reference, so it must notice if a name moves to another.

    Only the function's own names are seen, and not those of the functions that it calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(getattr(function, "__func__", function))
        self._cells: list[tuple[str, Any, Tensor]] = []
        self._globals: list[tuple[str, Tensor]] = []
        if not inspect.isfunction(function):
            return
        self._namespace = function.__globals__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if isinstance(value := _contents(cell), Tensor):
                self._cells.append((name, cell, value))
        for name in _global_names(function.__code__):
            if isinstance(value := self._namespace.get(name), Tensor):
                self._globals.append((name, value))

    def moved(self) -> list[str]:
        """The names that no longer mean the same tensor."""
        if not (self._cells or self._globals):
            return []
        found = [name for name, cell, tensor in self._cells if _contents(cell) is not tensor]
        return found + [name for name, x in self._globals if self._namespace.get(name) is not x]

    def refuse_moves(self) -> None:
        """If recording has rebound a name, put the tensor back and say what to do."""
        if moved := self.moved():
            for _, cell, tensor in self._cells:
                cell.cell_contents = tensor
            self._namespace.update(self._globals)
            raise RecordingError(f"a replay cannot rebind {moved[0]}: use {moved[0]}.assign(...)")


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _global_names(code: Any) -> set[str]:
    own = {i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    return own.union(*(_global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
