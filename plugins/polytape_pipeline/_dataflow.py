"""Liveness analysis that finds unused results, within a stage and between stages.

    multiply input -> output        The sum overwrites the product before anything
    add      input -> output        reads it, so the first step is reported.

The stage builder, the pipeline and the network validator share it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from polytape_pipeline._errors import PortError
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.cpu import CpuOp
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.registry import PASSTHROUGH_OPS
from polytape_pipeline._steps.step import ALL_KEYS, Step
from polytape_pipeline._steps.tensors import TensorOp
from polytape_pipeline._values import primary_key
from polytape_pipeline._wiring import Connection


def unused_steps(stage: Stage) -> Iterator[tuple[int, PortError]]:
    """Yield the position of each step whose result is unused, from last to first."""
    live: set[str] = set(_result_keys(stage))
    # Keys overwritten before a later step that reads all keys, or None if there is no such step.
    overwritten: set[str] | None = None
    for position, step in reversed(list(enumerate(stage._steps))):
        unused = []
        for key in reversed(step.written):
            if key not in live and (overwritten is None or key in overwritten):
                unused.append(key)
            live.discard(key)
            if overwritten is not None:
                overwritten.add(key)
        if unused and _is_dead(step, unused):
            message = (
                f"nothing reads {unused[0]!r}, which the step {step.name} of {stage.id!r} writes: "
                "add it to a later step's inputs or the stage's outputs, or remove the step"
            )
            yield position, PortError(message, "OP_RESULT_UNUSED")
        if step.inputs != ALL_KEYS:
            live.update(step.reads)
        elif not _is_passthrough(step):
            overwritten = set()
        else:
            live.add(stage.inputs[0].name if stage.inputs else "input")


def miswired_stages(
    stages: Sequence[Stage], connections: Collection[Connection], watched: Collection[str] = ()
) -> Iterator[tuple[Stage, PortError]]:
    """Yield the stages whose result is unused or whose input is ambiguous.

    `stages` is in execution order. Declared outputs and the results of `watched` stages count as
    used, because `Pipeline.latest` may read them.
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
                f"nothing reads the result of the stage {stage.id!r}: connect it to another "
                "stage, or declare an output port and read it with latest()"
            )
            yield stage, PortError(message, "STAGE_RESULT_UNUSED")


def sole_readers(stages: Sequence[Stage], watched: Collection[str]) -> dict[Stage, Stage]:
    """Map each stage whose only port is the sole reader of the previous result to that stage.

    A run input with the port's name would shadow that result, which can be checked only at run
    time.
    """
    return {
        following: stage
        for stage, following, read_later in _with_later_reads(stages)
        if _needs_reader(stage, watched) and not _is_read(stage, following, read_later)
    }


def _with_later_reads(stages: Sequence[Stage]) -> Iterator[tuple[Stage, Stage, set[str]]]:
    """Yield each stage, its successor and the names live after that, from last to first."""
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
    """Return whether the result must be read. A final CPU op may exist for its side effects."""
    if not stage._steps or stage.outputs or stage.id in watched:
        return False
    last = stage._steps[-1]
    return bool(last.written) and (not isinstance(last, CpuOp) or last.name == "passthrough")


def _result_keys(stage: Stage) -> Sequence[str]:
    """Return the keys that are live after the last step."""
    ports = list(stage._ports)
    if len(ports) > 1 or stage._written.intersection(ports):
        return ports
    if any(isinstance(step, CpuOp) and not step.written for step in stage._steps[-1:]):
        return ports
    key = stage._last_key
    return ports if key is None else [key]


def _is_dead(step: Step, unused: Collection[str]) -> bool:
    """Return whether a step is dead. One unused result is fine if it is a by-product of others."""
    if isinstance(step, CpuOp):  # It may write undeclared keys, or only log.
        return not _is_passthrough(step) and len(unused) == len(step.written)
    return isinstance(step, TensorOp | Expression) or len(unused) == len(step.written)


def _is_passthrough(step: Step) -> bool:
    return isinstance(step, CpuOp) and step.name in PASSTHROUGH_OPS


def _ambiguity(stage: Stage, following: Stage, read_later: Collection[str]) -> PortError | None:
    """Return an error if a network stage's `input` could be the run's or the previous result."""
    results, binding = stage._result_names, following._binding
    if not (following._from_json and binding.reads_input and binding.chains_to(results)):
        return None
    if not following.inputs and "output" in results:  # A stage without ports always reads `output`.
        return None
    if "input" in results or primary_key(results) not in read_later:
        return None
    return PortError(
        f"the input of the stage {following.id!r} could be the run's input or the result of "
        f"{stage.id!r} ({primary_key(results)!r}), which a later stage reads: add connections",
        "STAGE_INPUT_AMBIGUOUS",
    )
