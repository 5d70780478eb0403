"""Recognizes an op that an exporter has written out in others, where the whole is more exact."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from polytape_onnx._graph import Convert, Node
from polytape_onnx._table import NEWEST_OPSET, Converter, lookup


def rewritten(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The parts stay where they are: a tape drops them if nothing else reads them."""
    makers = {name: n for n in nodes if isinstance(n.work, Convert) for name in n.outputs if name}
    return tuple(_log_sum_exp(node, makers) or node for node in nodes)


def _log_sum_exp(node: Node, makers: Mapping[str, Node]) -> Node | None:
    """`Log(ReduceSum(Exp(x - ReduceMax(...))))`, the heart of a log-softmax."""
    if node.op != "Log" or not isinstance(node.work, Convert):
        return None
    chain = [node]
    for op, position in (("ReduceSum", 0), ("Exp", 0), ("Sub", 0), ("ReduceMax", 1)):
        maker = makers.get(chain[-1].inputs[position])
        if maker is None or maker.op != op:
            return None
        chain.append(maker)
    total, powers, whole = chain[1], chain[2], lookup("ReduceLogSumExp", NEWEST_OPSET)
    assert isinstance(total.work, Convert) and isinstance(whole, Converter)
    work = dataclasses.replace(total.work, converter=whole)
    return dataclasses.replace(node, inputs=(*powers.inputs, *total.inputs[1:]), work=work)
