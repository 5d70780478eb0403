"""The contents of a tape: a graph, its input names, its state and the structure of its result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polytape._base.tree import Tree
from polytape._tape.graph import Graph


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that persists between runs, as it was when the tape was made.

    Attributes:
        name: The key in `Program.state`.
        data: The tensor's contents.
        shared: Whether it is one of the engine's named tensors. Otherwise the program owns it.
    """

    name: str
    data: np.ndarray
    shared: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    """The graph's inputs are the `arguments` and the `state`. Its outputs fill `result_tree`."""

    graph: Graph
    arguments: tuple[str, ...]
    state: tuple[State, ...]
    result_tree: Tree
