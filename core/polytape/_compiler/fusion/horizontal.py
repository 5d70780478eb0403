"""Horizontal (sibling) fusion of reductions, so that the tensor which they share is read once.

    before:  [%1 = sum(%x)]  [%2 = multiply(%x, %y); %3 = sum(%2)]     reads %x twice
    after:   [%1 = sum(%x);   %2 = multiply(%x, %y); %3 = sum(%2)]     reads it once

Independent kernels that share no data can still share a launch: see `launch/batching.py`.
"""

from __future__ import annotations

from collections.abc import Hashable
from graphlib import TopologicalSorter

from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.fusion_graph import FusionGraph, FusionGroup


def fuse_horizontally(fusion: FusionGraph) -> None:
    """Merge reductions over the same rows that read the same input, or results of one kernel."""
    levels = _levels(fusion)
    siblings: dict[Hashable, FusionGroup] = {}
    for group in fusion.groups:
        if group.kind != "reduction":
            continue
        size, stores = group.size, fusion.stores(group)
        if any(fusion.flow.size(value) == size for value in stores):
            continue  # A kernel that writes whole rows cannot be split among workgroups.
        rows = tuple(group.positions.items())
        large = [
            value for value in sorted(group.loads) if fusion.flow.elements(value) >= hint(size)
        ]
        # Groups on the same level cannot depend on each other.
        keys = [(levels[group], rows, fusion.producer.get(value, value)) for value in large]
        sibling = next((siblings[key] for key in keys if key in siblings), None)
        # A split reduction needs a scratch binding for each result.
        if sibling is not None and not fusion.check_limits(
            {*sibling.commands, *group.commands}, len(fusion.stores(sibling)) + 2 * len(stores)
        ):
            fusion.merge(sibling, group)
        else:
            sibling = group
        siblings.update(dict.fromkeys(keys, sibling))


def _levels(fusion: FusionGraph) -> dict[FusionGroup, int]:
    """Return the length of the longest path from the graph's inputs to each group."""
    producers = {
        group: [fusion.producer[value] for value in group.loads if value in fusion.producer]
        for group in fusion.groups
    }
    levels: dict[FusionGroup, int] = {}
    for group in TopologicalSorter(producers).static_order():
        levels[group] = max((levels[producer] + 1 for producer in producers[group]), default=0)
    return levels
