"""Liveness analysis: finds the results that nothing reads, in a stage and between stages.

    multiply input -> output        Nothing reads the product before the sum
    add      input -> output        replaces it, so the first step is reported.

The builder, a pipeline and the validator of networks share it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from polytape_pipeline._errors import PortError
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.cpu import CpuOp
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.registry import PASSING_OPS
from polytape_pipeline._steps.step import EVERYTHING, Step
from polytape_pipeline._steps.tensors import TensorOp
from polytape_pipeline._values import primary
from polytape_pipeline._wiring import Connection


def unread_steps(stage: Stage) -> Iterator[tuple[int, PortError]]:
    """The position of each step whose result is lost, from the last to the first."""
    live: set[str] = set(_result_keys(stage))
    overwritten: set[str] | None = None  # Since a later step that reads all keys, if there is one.
    for position, step in reversed(list(enumerate(stage._steps))):
        unread = []
        for key in reversed(step.written):
            if key not in live and (overwritten is None or key in overwritten):
                unread.append(key)
            live.discard(key)
            if overwritten is not None:
                overwritten.add(key)
        if unread and _is_wasted(step, unread):
            message = (
                f"nothing reads {unread[0]!r}, which the step {step.name} of {stage.id!r} writes: "
                "name it among a later step's inputs or the stage's outputs, or remove the step"
            )
            yield position, PortError(message, "OP_RESULT_UNUSED")
        if step.inputs != EVERYTHING:
            live.update(step.reads)
        elif not _passes_on(step):
            overwritten = set()
        else:
            live.add(stage.inputs[0].name if stage.inputs else "input")


def miswired_stages(
    stages: Sequence[Stage], connections: Collection[Connection], watched: Collection[str] = ()
) -> Iterator[tuple[Stage, PortError]]:
    """The stages whose result is lost, or whose input could be either of two values.

    `stages` are in the order of their running. Named outputs, and those of `watched` stages, may be
    there for `Pipeline.latest` alone.
    """
    connected = {x.source for x in connections}
    for stage, following, read_later in _with_later_reads(stages):
        if connections:
            is_read = stage.id in connected
        else:
            if error := _ambiguity(stage, following, read_later):
                yield following, error
            is_read = bool(following._binding.only) or _is_read(stage, following, read_later)
        if not is_read and _needs_reader(stage, watched):
            message = (
                f"nothing reads the result of the stage {stage.id!r}: connect it to another stage, "
                "or declare an output port to read it by latest()"
            )
            yield stage, PortError(message, "STAGE_RESULT_UNUSED")


def sole_readers(stages: Sequence[Stage], watched: Collection[str]) -> dict[Stage, Stage]:
    """Each stage whose only port is the one reader of the stage before it, with that stage.

    A value of the port's own name would displace that result, which only a run can tell.
    """
    return {
        following: stage
        for stage, following, read_later in _with_later_reads(stages)
        if _needs_reader(stage, watched) and not _is_read(stage, following, read_later)
    }


def _with_later_reads(stages: Sequence[Stage]) -> Iterator[tuple[Stage, Stage, set[str]]]:
    """From the end: a stage, the next one, and the names that are still read after that one."""
    live: set[str] = set()
    for stage, following in reversed(list(itertools.pairwise(stages))):
        live.difference_update(following._result_names)
        yield stage, following, live
        live.update(following._binding.names)


def _is_read(stage: Stage, following: Stage, read_later: Collection[str]) -> bool:
    binding = following._binding
    by_name = (name in binding.names or name in read_later for name in stage._result_names)
    return binding.takes_previous or any(by_name)


def _needs_reader(stage: Stage, watched: Collection[str]) -> bool:
    """One that ends in a CPU op, or in a step with no outputs, may be there for its effects."""
    if not stage._steps or stage.outputs or stage.id in watched:
        return False
    last = stage._steps[-1]
    return bool(last.written) and (not isinstance(last, CpuOp) or last.name == "passthrough")


def _result_keys(stage: Stage) -> Sequence[str]:
    """The keys that are read after the last step."""
    ports = list(stage._ports)
    if len(ports) > 1 or stage._written.intersection(ports):
        return ports
    if any(isinstance(step, CpuOp) and not step.written for step in stage._steps[-1:]):
        return ports
    key = stage._last_key
    return ports if key is None else [key]


def _is_wasted(step: Step, unread: Collection[str]) -> bool:
    """One of several results may be a by-product, unless each is computed on its own."""
    if isinstance(step, CpuOp):  # It can write other keys too, or only log.
        return not _passes_on(step) and len(unread) == len(step.written)
    return isinstance(step, TensorOp | Expression) or len(unread) == len(step.written)


def _passes_on(step: Step) -> bool:
    return isinstance(step, CpuOp) and step.name in PASSING_OPS


def _ambiguity(stage: Stage, following: Stage, read_later: Collection[str]) -> PortError | None:
    """In a network, a result that has a reader further on may or may not be the next input too."""
    results, binding = stage._result_names, following._binding
    if not (following._from_json and binding.reads_input and binding.chains_to(results)):
        return None
    if not following.inputs and "output" in results:  # A stage with no ports always takes that.
        return None
    if "input" in results or primary(results) not in read_later:
        return None
    return PortError(
        f"the input of the stage {following.id!r} could be the run's input or the result of "
        f"{stage.id!r} ({primary(results)!r}), which a later stage reads: add connections",
        "STAGE_INPUT_AMBIGUOUS",
    )
