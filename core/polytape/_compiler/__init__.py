"""The compiler: one pass a file."""

from __future__ import annotations

from polytape._compiler.absorb import absorb
from polytape._compiler.arrange import arrange
from polytape._compiler.choose import choose
from polytape._compiler.clusters import Usage
from polytape._compiler.cost import Costs
from polytape._compiler.decompose import decompose
from polytape._compiler.fuse import fuse
from polytape._compiler.groups import Group, ordered_groups
from polytape._compiler.hoist import hoist
from polytape._compiler.in_place import reuse_places
from polytape._compiler.lower import Lowered
from polytape._compiler.materialize import materialize
from polytape._compiler.recompute import recompute
from polytape._compiler.schedule import Schedule, schedule
from polytape._compiler.shorten import shorten
from polytape._compiler.siblings import join_siblings
from polytape._compiler.simplify import simplify
from polytape._compiler.sink import sink
from polytape._compiler.target import Options, Target
from polytape._compiler.traffic import Traffic
from polytape._tape.graph import Graph


def compile_graph(graph: Graph, state: int, target: Target, options: Options) -> Schedule:
    """Compile a graph whose last `state` inputs stay on the device from run to run."""
    graph = shorten(simplify(decompose(graph, target)))
    graph = materialize(arrange(graph, target.limits))
    usage, costs, limits = Usage(graph), Costs(graph), target.limits
    traffic = Traffic(sink(fuse(usage, limits), usage, costs, limits), usage, limits)
    join_siblings(traffic)
    recompute(traffic, costs)
    absorb(traffic)
    join_siblings(traffic)
    resident = set(graph.inputs[len(graph.inputs) - state :])
    groups = hoist(graph, ordered_groups(traffic), resident)
    choices = choose((group.body for group in groups), target, options)

    def in_place(group: Group) -> bool:
        lowered = choices[group.body.signature].lowered
        return isinstance(lowered, Lowered) and lowered.in_place

    groups = reuse_places(graph, groups, in_place)
    copies = (group.body for group in groups if group.body.signature not in choices)
    choices |= choose(copies, target, options)
    return schedule(graph, groups, choices, resident, target, options)
