"""The graph rewrites, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from polytape._compiler.dump import dump
from polytape._compiler.graph.activations import widen_activations
from polytape._compiler.graph.attention import recognize_attention
from polytape._compiler.graph.attention_layout import store_heads_last
from polytape._compiler.graph.channels_last import choose_channels_last
from polytape._compiler.graph.comparisons import fold_comparisons
from polytape._compiler.graph.decompose import decompose
from polytape._compiler.graph.in_place import scatter_in_place
from polytape._compiler.graph.join_gemms import join_gemms, join_quantized_gemms
from polytape._compiler.graph.layout import make_gemm_operands_contiguous
from polytape._compiler.graph.layout_propagation import propagate_layouts
from polytape._compiler.graph.loops import optimize_loops
from polytape._compiler.graph.materialize import materialize
from polytape._compiler.graph.simplify import simplify
from polytape._compiler.graph.slice_pushdown import push_slices_down
from polytape._compiler.graph.split_norms import split_group_norms
from polytape._compiler.graph.view_chains import cut_view_chains
from polytape._compiler.target import Target
from polytape._tape.graph import Graph

# Each rewrite keeps the graph's inputs, and the types and values of its results, except that
# `materialize` drops a result's last reshape.
REWRITES: tuple[Callable[[Graph, Target], Graph], ...] = (
    optimize_loops,
    fold_comparisons,
    recognize_attention,
    widen_activations,
    scatter_in_place,
    choose_channels_last,
    split_group_norms,
    join_quantized_gemms,
    decompose,  # From here on there are only primitives, and no elementwise op broadcasts.
    simplify,  # From here on there is no dead code, which fusion relies on.
    push_slices_down,
    join_gemms,
    store_heads_last,
    propagate_layouts,
    cut_view_chains,
    make_gemm_operands_contiguous,
    materialize,  # This comes last, because other rewrites could remove the copies that it adds.
)


def rewrite(graph: Graph, target: Target) -> Graph:
    for rewrite_pass in REWRITES:
        graph = rewrite_pass(graph, target)
        dump(rewrite_pass.__name__, graph)
    return graph
