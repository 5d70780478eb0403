"""Batches consecutive device steps, across stages, and caches each batch as one compiled tape."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import polytape as pt
from polytape.op import Spec
from polytape_media import Frame
from polytape_pipeline._errors import join_names
from polytape_pipeline._parameters import ParameterValue, Snapshot
from polytape_pipeline._ports import Output
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.step import DeviceStep
from polytape_pipeline._values import Value, detached, spec_of

log = logging.getLogger("polytape")

T = TypeVar("T")
# The location of a step's operand: a non-negative index into the batch's results, or `~index` into
# its inputs. An operand whose shape alone is needed can be a Spec, and a missing one is None.
Slot = int | Spec | None
# Stream, stage, step, key and spec.
_StateName = tuple[str | None, Stage | None, DeviceStep, str, Spec]


class Node(NamedTuple):
    """One step's part of a tape's cache key. `slots` holds its inputs, then its references."""

    stage: Stage | None
    step: DeviceStep
    keys: tuple[str, ...]
    slots: tuple[Slot, ...]
    baked: Hashable
    stream: str | None  # The stream whose state the step updates, if any.


class Batch:
    """Device steps that have not run yet. `failed` is the node being recorded, for errors."""

    def __init__(self, engine: pt.Engine) -> None:
        self.engine = engine
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.slots: dict[Value, int] = {}
        self.snapshots: dict[Stage | None, Snapshot] = {}
        self.failed: Node | None = None

    def add(
        self,
        stage: Stage | None,
        step: DeviceStep,
        keys: tuple[str, ...],
        values: Sequence[Value | None],
        snapshot: Snapshot,
        stream: str | None,
    ) -> list[Value]:
        slots: list[Slot] = []
        read = len(values) - len(step.shape_refs)
        for position, value in enumerate(values):
            if value is None or value in self.slots:
                slots.append(None if value is None else self.slots[value])
            elif position >= read:
                slots.append(value.spec)
            else:
                slots.append(self.slots.setdefault(value, ~len(self.inputs)))
                self.inputs.append(value)
        if (baked := snapshot.keys.get(step)) is None:
            uses = stage._uses.get(step, {}) if stage else {}
            baked = tuple(snapshot.settings[name].key(baked=flag) for name, flag in uses.items())
            snapshot.keys[step] = baked
        owner = stream if step.keeps_state else None
        self.nodes.append(Node(stage, step, keys, tuple(slots), baked, owner))
        self.snapshots[stage] = snapshot
        outputs = [Value() for _ in step.written]
        for value in outputs:
            self.slots[value] = len(self.outputs)
            self.outputs.append(value)
        return outputs


@dataclass(eq=False)
class _Tape:
    function: Any
    program: pt.Program
    state: set[_StateName]


@dataclass(eq=False)
class _ParameterTensor:
    """The device tensor that holds a parameter, with the value last uploaded to it."""

    tensor: pt.Tensor
    setting: ParameterValue


class TapeCache:
    """LRU caches of a pipeline's compiled tapes and the state tensors that they close over."""

    def __init__(self, pipeline: str, tapes: int, tensors: int) -> None:
        self._pipeline = pipeline
        self._capacity, self._tensor_capacity = tapes, tensors
        self._lock = threading.RLock()
        self._tapes: OrderedDict[Hashable, _Tape] = OrderedDict()
        self._state: OrderedDict[_StateName, pt.Tensor] = OrderedDict()
        self._parameter_tensors: dict[
            tuple[Stage | None, pt.Engine], dict[tuple[str, Hashable], _ParameterTensor]
        ] = {}
        self._step_objects: dict[DeviceStep, Any] = {}
        self._batch: Batch | None = None
        self._has_warned = False
        self.recordings = 0

    def run(self, batch: Batch, wanted: Iterable[Value]) -> None:
        """Run a batch and fill in the `wanted` values. The others are never materialized."""
        slots = (batch.slots.get(value, -1) for value in wanted)
        results = tuple(sorted({slot for slot in slots if slot >= 0}))
        engine = batch.engine
        key = (engine, results, *batch.nodes, *[value.signature for value in batch.inputs])
        with self._lock, engine.activate(), pt.no_grad():
            operands = [value.operand(engine) for value in batch.inputs]
            self._upload_parameters(batch)
            self._batch = batch
            try:
                if (tape := self._tapes.get(key)) is None:
                    tape = self._compile(key, batch, results, operands)
                self._tapes.move_to_end(key)
                for name in tape.state:
                    self._state.move_to_end(name)
                found = tape.function(*operands)
            finally:
                self._batch = None
                self._evict()
        for slot, data in zip(results, found, strict=True):
            batch.outputs[slot].fill(data)

    def programs(self) -> list[pt.Program]:
        with self._lock:
            return [tape.program for tape in self._tapes.values()]

    def forget(self, stream: str) -> None:
        with self._lock:
            for name in [name for name in self._state if name[0] == stream]:
                self._drop_state(name)

    def clear(self) -> None:
        with self._lock:
            for cache in (self._tapes, self._state, self._parameter_tensors, self._step_objects):
                cache.clear()

    def _compile(
        self, key: Hashable, batch: Batch, results: Sequence[int], operands: Sequence[Any]
    ) -> _Tape:
        state: set[_StateName] = set()

        def record(*inputs: Any) -> list[Any]:
            return self._record(inputs, results, state)

        # The warnings of `jit` quote the function's name, so make it identify the pipeline.
        stages = join_names(repr(stage.id) for stage in batch.snapshots if stage) or "its frames"
        name = f"the tape that Pipeline({self._pipeline!r}) holds for {stages}"
        record.__name__ = record.__qualname__ = name
        function = pt.jit(record)
        tape = self._tapes[key] = _Tape(function, function.program(*operands), state)
        return tape

    def _record(
        self, inputs: Sequence[Any], results: Sequence[int], state: set[_StateName]
    ) -> list[Any]:
        """Trace the batch. `jit` calls this again if a step's own state or flags have changed."""
        batch = self._batch
        assert batch is not None
        outputs: list[Any] = []
        for node in batch.nodes:
            batch.failed, step = node, node.step
            found: list[Any] = [
                (outputs[slot] if slot >= 0 else inputs[~slot]) if isinstance(slot, int) else slot
                for slot in node.slots
            ]
            read = len(node.keys) + len(step.tensor_refs)
            specs = [x if isinstance(x, Spec) else spec_of(x) for x in found[read:]]
            call = step.bind(node.keys, found[:read], specs, batch.snapshots[node.stage])
            recorded = step.record(call, _RecordingContext(self, batch, node, state))
            assert len(recorded) == len(step.written), "later slots would shift"
            outputs += map(_recordable, recorded)
        batch.failed = None
        self.recordings += 1
        return [outputs[slot] for slot in results]

    def _upload_parameters(self, batch: Batch) -> None:
        for stage, snapshot in batch.snapshots.items():
            for (name, kind), parameter in self._parameter_tensors.get(
                (stage, batch.engine), {}
            ).items():
                setting = snapshot.settings[name]
                if setting is not parameter.setting and setting.key(baked=False) == kind:
                    parameter.tensor.assign(setting.array)
                    parameter.setting = setting

    def _drop_state(self, name: _StateName) -> None:
        del self._state[name]
        for key in [key for key, tape in self._tapes.items() if name in tape.state]:
            del self._tapes[key]

    def _superseded(self) -> list[_StateName]:
        """Return the state for shapes that a stream no longer has, least recently used first."""
        current = {name[:-1]: name for name in self._state}
        return [name for name in self._state if current[name[:-1]] is not name]

    def _evict(self) -> None:
        excess = len(self._state) - self._tensor_capacity
        for name in self._superseded()[:excess] if excess > 0 else ():
            self._drop_state(name)
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "a history or a reused shader output was evicted and restarts from zeros: "
                    "raise tensor_cache"
                )
        while len(self._tapes) > self._capacity:
            self._tapes.popitem(last=False)


class _RecordingContext:
    """Implements `Recording`. Its tensors outlive the trace, so they are created outside it."""

    def __init__(self, tapes: TapeCache, batch: Batch, node: Node, state: set[_StateName]) -> None:
        self._tapes, self._node, self._state = tapes, node, state
        self._snapshot, self.engine = batch.snapshots[node.stage], batch.engine
        self.ports: Mapping[str, Output] = node.stage._ports if node.stage else {}

    def parameter(self, name: str) -> Any:
        setting, stage = self._snapshot.setting(name), self._node.stage
        assert stage is not None
        if stage._uses[self._node.step][name]:
            return setting.value
        parameter_tensors = self._tapes._parameter_tensors.setdefault((stage, self.engine), {})
        key = name, setting.key(baked=False)
        if key not in parameter_tensors:
            parameter_tensors[key] = _ParameterTensor(
                self._outside_recording(lambda: pt.asarray(setting.array)), setting
            )
        return parameter_tensors[key].tensor.detach()

    def state(self, key: str, spec: Spec) -> pt.Tensor:
        name = (self._node.stream, self._node.stage, self._node.step, key, spec)
        if name not in self._tapes._state:
            self._tapes._state[name] = self._outside_recording(
                lambda: pt.zeros(spec.shape, dtype=spec.dtype)
            )
        self._state.add(name)
        return self._tapes._state[name]

    def once(self, make: Callable[[], T]) -> T:
        step = self._node.step
        if step not in self._tapes._step_objects:
            self._tapes._step_objects[step] = self._outside_recording(make)
        return self._tapes._step_objects[step]

    def _outside_recording(self, make: Callable[[], T]) -> T:
        def on_engine() -> T:
            with self.engine.activate():
                return make()

        return contextvars.Context().run(on_engine)


def _recordable(result: Any) -> Any:
    return detached(result) if isinstance(result, pt.Tensor | Frame) else pt.asarray(result)
