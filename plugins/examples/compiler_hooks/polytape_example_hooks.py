"""A tape pass and a kernel candidate for Polytape's compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import polytape as pt
from polytape import kernel as k
from polytape.plugin import Command, Graph, KernelDevice, Limits, hookimpl

POLYTAPE_API = 1
_SHARE = 8  # Elements for each thread.


def log_of_softmax(graph: Graph) -> Graph:
    """Rewrites `log(softmax(x))` as `log_softmax(x)`, which does not underflow.

    The softmax is left where it is: the compiler drops it if nothing else reads it.
    """
    log_softmax = next(op for op in pt.op.registered() if op.name == "log_softmax")

    def rewritten(command: Command) -> Command:
        inner = graph.producers.get(command.operands[0]) if command.op.name == "log" else None
        if inner is None or inner.op.name != "softmax":
            return command
        return Command(log_softmax, inner.operands, inner.attrs, command.results, command.origin)

    return dataclasses.replace(graph, commands=tuple(map(rewritten, graph.commands)))


def coarse_map(body: Graph, device: KernelDevice, limits: Limits) -> list[k.Candidate]:
    """For elementwise groups, a kernel of fewer workgroups in which each thread does more."""
    if any(command.op.has_kernels or command.op.lowering is None for command in body.commands):
        return []
    size, threads = body.values[body.outputs[0]].size, min(limits.threads, 128)

    def emit(memory: Sequence[k.Memory], workgroup: k.Index) -> None:
        with (
            k.loop(_SHARE) as step,
            k.below((workgroup * _SHARE + step) * threads + k.thread(), size) as position,
        ):
            k.Fused(body, memory).write(body.outputs, [position])

    return [k.Candidate("coarse-map", (k.Part(threads, -(-size // (threads * _SHARE)), emit),))]


@hookimpl
def polytape_passes() -> list[Callable[[Graph], Graph]]:
    return [log_of_softmax]


@hookimpl
def polytape_candidates() -> list[Callable[..., Any]]:
    return [coarse_map]
