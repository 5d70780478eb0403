"""Replaces patterns that exporters write out with a single op that is numerically more stable."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from polytape_onnx._graph import Convert, Node
from polytape_onnx._registry import NEWEST_OPSET, Converter, lookup


def rewrite(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Rewrite each matching node. The pattern's other nodes stay, and are dead code if unused."""
    producers = {
        name: n for n in nodes if isinstance(n.work, Convert) for name in n.outputs if name
    }
    return tuple(_log_sum_exp(node, producers) or node for node in nodes)


def _log_sum_exp(node: Node, producers: Mapping[str, Node]) -> Node | None:
    """Match `Log(ReduceSum(Exp(x - ReduceMax(...))))`, the core of a log-softmax."""
    if node.op != "Log" or not isinstance(node.work, Convert):
        return None
    chain = [node]
    for op, position in (("ReduceSum", 0), ("Exp", 0), ("Sub", 0), ("ReduceMax", 1)):
        producer = producers.get(chain[-1].inputs[position])
        if producer is None or producer.op != op:
            return None
        chain.append(producer)
    total, exp, converter = chain[1], chain[2], lookup("ReduceLogSumExp", NEWEST_OPSET)
    assert isinstance(total.work, Convert) and isinstance(converter, Converter)
    work = dataclasses.replace(total.work, converter=converter)
    return dataclasses.replace(node, inputs=(*exp.inputs, *total.inputs[1:]), work=work)
