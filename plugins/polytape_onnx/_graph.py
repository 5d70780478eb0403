"""The validated form of a model's graph. Only `Expand` still refers to a protobuf."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from polytape_onnx._registry import Converter, Expansion


@dataclass(frozen=True)
class Graph:
    """`stored` maps each initializer and Constant to its index in the model's list of tensors."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: Mapping[str, int]
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Convert:
    """A node that a converter records. Each group in `same_dtype` must share one dtype."""

    converter: Converter
    attributes: Mapping[str, Any]
    same_dtype: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Expand:
    """A node that is replaced by its schema's function, which may depend on the input types."""

    expansion: Expansion
    node: onnx.NodeProto
    opset: int


@dataclass(frozen=True)
class Call:
    """A call of a model-local function, with its attributes substituted."""

    body: Graph


@dataclass(frozen=True)
class Branch:
    """An `If` node."""

    then: Graph
    otherwise: Graph


@dataclass(frozen=True)
class Loop:
    """A `Loop` node."""

    body: Graph


@dataclass(frozen=True)
class Scan:
    """A `Scan` node. Each scanned input and stacked output has an axis, and may be reversed."""

    body: Graph
    inputs: tuple[tuple[int, bool], ...]
    outputs: tuple[tuple[int, bool], ...]


Work = Convert | Expand | Call | Branch | Loop | Scan


@dataclass(frozen=True)
class Node:
    """An omitted optional input or output has an empty name."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    work: Work

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"
