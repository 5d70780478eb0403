"""Layout selection: decides whether a graph's convolutions run channels-last (NHWC).

    %2 = convolution(%0, %w)    ->    %2 = channels_last_convolution(%0, %w)

The new op computes the same result. Its decomposition transposes the input and the output, and
`layout_propagation.py` cancels these transposes between one convolution and the next.
"""

from __future__ import annotations

import math
from dataclasses import replace

from polytape._base.dtypes import is_half, kind
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph

_CONVOLUTIONS = ("convolution", "transposed_convolution", "convolution_weight_gradient")
_MIN_CHANNELS = 8  # With fewer on both sides, as in an image filter, the rows are better vectors.


def choose_channels_last(graph: Graph, target: Target) -> Graph:
    eligible = {command for command in graph.commands if _is_eligible(graph, command)}
    if len(eligible) < 2 and not any(_repays_transposes(graph, c, target) for c in eligible):
        return graph
    commands = (
        replace(c, op=registry[f"channels_last_{c.op.name}"]) if c in eligible else c
        for c in graph.commands
    )
    return replace(graph, commands=tuple(commands))


def _is_eligible(graph: Graph, command: Command) -> bool:
    if command.op.name not in _CONVOLUTIONS:
        return False
    specs = [graph.values[value] for value in (*command.operands, command.result)]
    return kind(specs[0].dtype) == "f" and max(hint(x.shape[1]) for x in specs) >= _MIN_CHANNELS


def _repays_transposes(graph: Graph, command: Command, target: Target) -> bool:
    """Return whether a convolution that has no neighbour to share its layout still gains."""
    x = graph.values[command.operands[0]]
    on_matrix_units = is_half(x.dtype) and bool(target.spec.matrix_units)
    is_depthwise = command.attrs["groups"] == hint(x.shape[1]) > 1
    return math.prod(command.attrs["sizes"]) > 1 and (on_matrix_units or is_depthwise)
