"""A model's graph once it has been checked, free of protocol buffers but for schema functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from polytape_onnx._table import Converter, Expansion


@dataclass(frozen=True)
class Graph:
    """`stored` gives the position of each initializer and Constant in the model's list of them."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: Mapping[str, int]
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Convert:
    """`alike` lists the sets of inputs that must have one dtype."""

    converter: Converter
    attributes: Mapping[str, Any]
    alike: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Expand:
    """A schema's function, whose body may depend on the types of the inputs."""

    expansion: Expansion
    node: onnx.NodeProto
    opset: int


@dataclass(frozen=True)
class Call:
    """One of the model's own functions, with its attributes filled in."""

    body: Graph


@dataclass(frozen=True)
class Branch:
    then: Graph
    otherwise: Graph


@dataclass(frozen=True)
class Node:
    """An input or output that is left out has an empty name."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    work: Convert | Expand | Call | Branch

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"
