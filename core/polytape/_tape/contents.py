"""What a tape holds: a graph, names for its inputs, its state and the form of its result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polytape._base.tree import Tree
from polytape._tape.graph import Graph


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that outlives a run, with its contents when the tape was taken.

    `shared` state is one of the engine's named tensors; other state belongs to the program.
    """

    name: str
    data: np.ndarray
    shared: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    """The graph's inputs are the `arguments`, then the `state`; its outputs fill a tree."""

    graph: Graph
    arguments: tuple[str, ...]
    state: tuple[State, ...]
    _result: Tree
