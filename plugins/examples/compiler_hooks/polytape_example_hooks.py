"""A graph pass and a kernel candidate for Polytape's compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import polytape as pt
from polytape import kernel as k
from polytape.plugin import Command, DeviceSpec, Graph, hookimpl

POLYTAPE_API = 1
_ELEMENTS_PER_THREAD = 8


def log_of_softmax(graph: Graph) -> Graph:
    """Rewrite `log(softmax(x))` as `log_softmax(x)`, which does not underflow.

    The softmax stays in the graph. Dead-code elimination removes it if nothing else reads it.
    """
    log_softmax = next(op for op in pt.op.registered() if op.name == "log_softmax")

    def rewritten(command: Command) -> Command:
        producer = graph.producers.get(command.operands[0]) if command.op.name == "log" else None
        if producer is None or producer.op.name != "softmax":
            return command
        return Command(
            log_softmax, producer.operands, producer.attrs, command.results, command.origin
        )

    return dataclasses.replace(graph, commands=tuple(map(rewritten, graph.commands)))


def coarse_map(body: Graph, spec: DeviceSpec) -> list[k.Candidate]:
    """Offer a thread-coarsened kernel for elementwise fusion groups: more work for each thread."""
    if any(command.op.has_kernels or command.op.lowering is None for command in body.commands):
        return []
    size, threads = body.values[body.outputs[0]].size, min(spec.threads, 128)

    def emit(memory: Sequence[k.Memory], workgroup: k.Index) -> None:
        with (
            k.loop(_ELEMENTS_PER_THREAD) as step,
            k.below(
                (workgroup * _ELEMENTS_PER_THREAD + step) * threads + k.thread(), size
            ) as position,
        ):
            k.Fused(body, memory).write(body.outputs, [position])

    return [
        k.Candidate(
            "coarse-map", (k.Part(threads, -(-size // (threads * _ELEMENTS_PER_THREAD)), emit),)
        )
    ]


@hookimpl
def polytape_passes() -> list[Callable[[Graph], Graph]]:
    return [log_of_softmax]


@hookimpl
def polytape_candidates() -> list[Callable[..., Any]]:
    return [coarse_map]
