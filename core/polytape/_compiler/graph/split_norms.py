"""Split reduction for the group norms of a channels-last graph.

    y = layer_norm(x)    ->    m, v = the mean and the variance of each run of pixels of one channel
                               y = (x - mean(m)) / sqrt(mean(v + (m - mean(m))**2) + eps)

A group has only a few bytes of each pixel, so a workgroup that normalizes one wastes most of each
memory transaction, in three passes. The runs are read once, coalesced and by the whole device.
"""

from __future__ import annotations

import functools
import math

from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.splice import Replacement, Splicer, splice
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph
from polytape._tensor.tensor import Tensor, call

# One workgroup for each group is as fast if the group is small, or if its registers hold the group
# and its channels fill a memory transaction.
_SMALL, _IN_REGISTERS, _MANY_CHANNELS = 2048, 8192, 16
_RUNS = (16, 15, 14, 13, 12, 18, 17, 11, 10, 9, 8, *range(19, 65), 7, 6, 5, 4)  # The best first.


def split_group_norms(graph: Graph, target: Target) -> Graph:
    if target.spec.cpu or not any(c.op.name.startswith("channels_last_") for c in graph.commands):
        return graph
    replacements: dict[Command, Replacement] = {}
    for command in graph.commands:
        pixels = _pixels(graph, command) if command.op.name == "layer_norm" else 1
        run = next((size for size in _RUNS if pixels % size == 0), None)
        if run is not None:
            replacements[command] = functools.partial(_normalized, command, run)
    return splice(graph, replacements)


def _pixels(graph: Graph, norm: Command) -> int:
    """Return the pixels of each image if the norm is over large groups of channels, or else 1."""
    value = norm.operands[0]
    shape = graph.values[value].shape
    if len(shape) != 3 or norm.attrs["axes"] != (2,) or hint(shape[2]) <= _SMALL or 0 in shape:
        return 1
    while (producer := graph.producers.get(value)) and producer.op.name in ("reshape", "astype"):
        (value,) = producer.operands
    images = graph.values[value].shape
    if len(images) < 3 or images[0] != shape[0] or images[1] % shape[1]:
        return 1
    is_fast = hint(shape[2]) <= _IN_REGISTERS and hint(images[1] // shape[1]) >= _MANY_CHANNELS
    return 1 if is_fast else math.prod(images[2:])


def _normalized(norm: Command, run: int, splicer: Splicer) -> Tensor:
    return call("split_layer_norm", splicer[norm.operands[0]], run=run, eps=norm.attrs["eps"])
