"""One pass through the stages. Device steps gather until the host needs what they give."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from polytape_media import Frame
from polytape_pipeline import _parameters
from polytape_pipeline._errors import PortError, listed
from polytape_pipeline._parameters import Snapshot
from polytape_pipeline._ports import Input
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._run.tapes import Batch
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.step import EVERYTHING, DeviceStep, HostStep, Step
from polytape_pipeline._steps.tensors import Check, Colours, Stack
from polytape_pipeline._values import Value, Values, derived_aspect, primary

T = TypeVar("T")
# It yields where a step has gone to an executor, and is to go on once that is done.
Going = Generator[tuple[Step, Future], None, T]

_NO_PARAMETERS = Snapshot({})
_STACK, _COLOURS = Stack("stack", ["*"], ["stack"]), Colours("colours", ["frame"], ["rgb"])


class Abandoned(BaseException):
    """The pipeline has stopped in mid-frame."""


class Run:
    """`stage` and `step` say where it is. `kept` gathers outputs by stage and stream."""

    def __init__(
        self, runtime: Runtime, plan: Plan, is_abandoned: Callable[[], bool] | None = None
    ) -> None:
        self._runtime, self._plan, self._events = runtime, plan, runtime.events
        self._is_abandoned, self._streaming = is_abandoned, is_abandoned is not None
        with _parameters.changing:
            self._snapshots = {stage: stage.parameters._snapshot for stage in plan.stages}
        self._batch: Batch | None = None
        self._unfinished: list[tuple[Stage, Step | None, str | None, float]] = []
        self._held: list[Values] = []
        # Results since the last flush, which alone can be pending: to keep, and to feed stages.
        self._to_keep: list[Values] = []
        self._to_feed: list[Values] = []
        self._scope: Values = {}
        self._position = 0
        self._returned: list[Collection[str]] = []  # By the stage's steps that name no outputs.
        self.stream: str | None = None
        self.stage: Stage | None = None
        self.step: Step | None = None
        self.timings: dict[str, float] = {}
        self.kept: dict[tuple[str, str | None], Values] = {}

    def stacked(self, frames: Sequence[Values]) -> Values:
        found = {}
        for name in frames[0]:
            values = [frame[name] for frame in frames]
            if all(isinstance(value.copies.get(None), np.ndarray) for value in values):
                found[name] = Value(np.stack([value.on(None) for value in values]))
                found[name].pixel_aspect = derived_aspect(values, keeps_pixels=True)
            else:
                (found[name],) = self._defer(None, _STACK, ("*",) * len(values), values)
        return found

    def each(self, inputs: Values, stream: str | None) -> Going[Values]:
        """The stages before any merge."""
        self.stream = stream
        if self._plan.optional:
            self._plan.check_names(inputs)
        if self._plan.feeds:
            result = yield from self._by_connections(inputs)
        else:
            result = yield from self._in_order(self._plan.each, inputs)
        self._held.append(result)
        return result

    def merged(self, inputs: Values) -> Going[Values]:
        """The stages from the merge on."""
        self.stream = None
        self.flush(inputs)
        return (yield from self._in_order(self._plan.merged, inputs))

    def whole(self, inputs: Values) -> Going[Values]:
        """All stages. For a merge, each input called `stream_<id>` is a frame of that stream."""
        frames = {name: x for name, x in inputs.items() if name.startswith("stream_")}
        if self._plan.merged and frames:
            others = {name: x for name, x in inputs.items() if name not in frames}
            for name, value in frames.items():
                outputs = yield from self.each({"input": value, **others}, name[len("stream_") :])
                frames[name] = main_value(outputs) or value
            result = yield from self.merged(frames)
        else:
            result = yield from self.each(inputs, None)
            if self._plan.merged:
                result = yield from self.merged(result if self._plan.each else inputs)
        self.finish(result)
        return result

    def finish(self, result: Values) -> None:
        self._held = []
        self.flush(result)
        for values in (result, *self.kept.values()):
            for value in values.values():
                value.outlast(self._runtime.helper)

    def flush(self, also: Values | None = None) -> None:
        """Run the device steps that have gathered, for the values that may still be needed."""
        if (batch := self._batch) is not None:
            self._batch = None
            try:
                self._runtime.tapes.run(batch, self._wanted(also or {}))
            except BaseException:
                first = next((node for node in batch.nodes if node.stage), batch.nodes[0])
                self.stage = (batch.failed or first).stage
                self.step = batch.failed.step if batch.failed else None
                raise
            if self._runtime.benchmark:
                batch.engine.synchronize()
        self._to_keep, self._to_feed = [], []
        self._settle()

    def report(self, error: BaseException) -> None:
        """Tell the listeners, and the error where it was raised."""
        where: dict[str, Any] = {
            "stream": self.stream,
            "error": error,
            "raised": not self._streaming,
        }
        if self.stage is None:
            return self._events.emit("pipeline_error", **where)
        step = None if self.step is None or isinstance(self.step, Check) else self.step.name
        place = f"the stage {self.stage.id!r} of {self._runtime.id!r}"
        note = f"In the step {step} of {place}." if step else f"In {place}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        if step is not None:
            self._events.emit("operation_error", stage=self.stage.id, operation=step, **where)
        self._events.emit("stage_error", stage=self.stage.id, operation=step, **where)

    def _wanted(self, also: Values) -> Iterator[Value]:
        for values in (also, *self._held, *self._to_keep, *self._to_feed):
            yield from values.values()
        if self._scope and self.stage is not None:
            yield from self.stage._wanted(self._scope, self._position)

    def _in_order(self, routes: Sequence[Route], inputs: Values) -> Going[Values]:
        pool, result, claimed = dict(inputs), inputs, self._plan.claimed
        self._held.append(pool)
        for route in routes:
            if route.takes(self.stream):
                stage = self.stage = route.stage
                if stage in self._plan.sole_readers and (only := stage._binding.only) in pool:
                    raise PortError(
                        f"it gets {only!r} by name, so nothing reads the result of the stage "
                        f"{self._plan.sole_readers[stage].id!r}: give this one an 'input' too",
                        "STAGE_RESULT_UNUSED",
                    )
                scope = stage._binding.scope(pool, result, claimed, is_first=result is inputs)
                result = (yield from self._stage(stage, scope)) or result
                pool.update(result)
        self._held.pop()
        return (
            {"output": inputs["input"]} if result is inputs and [*inputs] == ["input"] else result
        )

    def _by_connections(self, inputs: Values) -> Going[Values]:
        outputs: dict[str, Values] = {}  # Of the stages that have not been skipped.
        result: Values = {}
        self._held.append(inputs)
        for route in self._plan.each:
            scope = self._fed(route.stage, inputs, outputs) if route.takes(self.stream) else None
            result = {}
            if scope is not None:
                result = outputs[route.stage.id] = yield from self._stage(route.stage, scope)
                self._to_feed.append(result)
        self._held.pop()
        self._to_feed = []
        return result

    def _fed(self, stage: Stage, inputs: Values, outputs: dict[str, Values]) -> Values | None:
        """None if a stream's frame has not come through one of its sources."""
        feeds = self._plan.feeds.get(stage.id, [])
        scope = {x.name: inputs[x.name] for x in stage.inputs if x.name in inputs}
        for feed in feeds:
            if feed.source not in outputs:
                return None
            if feed.output not in outputs[feed.source]:
                self.stage = stage
                raise PortError(f"the stage {feed.source!r} gave no {feed.output!r}")
            scope[feed.input] = outputs[feed.source][feed.output]
        return scope if feeds or stage.inputs else dict(inputs)

    def _stage(self, stage: Stage, scope: Values) -> Going[Values]:
        began, heard = time.perf_counter(), self._events.heard
        self.stage, self.step, self._scope, self._position = stage, None, scope, 0
        self._go_on()
        if heard:
            self._events.emit("stage_start", stage=stage.id, stream=self.stream)
        if stage.inputs:
            self._admit(stage, scope)
        if stage._from_json and "input" not in scope:
            stage._binding.add_alias(scope)
        for self._position, step in enumerate(stage._steps):
            self.step = step
            yield from self._step(stage, step, scope)
            self._go_on()
        self.step, self._position = None, len(stage._steps)
        result = self._scope = stage._result(scope, self._returned)
        self._returned.clear()
        for name, value in list(result.items()) if stage.outputs else ():
            if name in stage._output_checks:
                self._check(stage, stage._output_checks[name], value)
            if name in stage._histories:
                (result[name],) = self._defer(stage, stage._histories[name], (name,), [value])
        self._scope = {}
        if self._runtime.keep is None or stage.id in self._runtime.keep:
            self.kept[stage.id, self.stream] = result
            self._to_keep.append(result)
        self._unfinished.append((stage, None, self.stream, began))
        if self._batch is None or self._runtime.benchmark:
            self.flush(result)
        self.stage = None
        return result

    def _admit(self, stage: Stage, scope: Values) -> None:
        for port, check in stage._input_checks:
            if port.asset is not None and (port.required or self._expects(port.asset)):
                scope[port.name] = self._asset(port, port.asset)
            if port.name in scope:
                self._check(stage, check, scope[port.name])
            elif port.required:
                given = self._held[-1]
                raise PortError(f"the input {port.name!r} is missing; there are: {listed(given)}")

    def _expects(self, asset: str) -> bool:
        """Whether an optional asset is loaded, or would be by a start that has not happened."""
        assets, started = self._runtime.assets, self._runtime.links.started
        if asset in assets:
            return True
        declared = assets._declared.get(asset)
        is_stopped = not self._streaming and (started is None or started.is_stopping)
        return is_stopped and declared is not None and declared.strategy == "preload"

    def _asset(self, port: Input, name: str) -> Value:
        """Flat data takes the port's shape. An array keeps its own, which the port then checks."""
        tensor = self._runtime.assets.tensor(name, port.dtype, device=self._runtime.engine)
        if port.shape is not None and (tensor.ndim <= 1 or tensor.size == 1):
            tensor = tensor.reshape([-1 if size is None else size for size in port.shape])
        return Value(tensor)

    def _check(self, stage: Stage, check: Check, value: Value) -> None:
        if value.pending:
            assert self._batch is not None
            self._batch.add(stage, check, check.inputs, [value], self._snapshots[stage], None)
        else:
            check.admit(value.spec)

    def _step(self, stage: Stage, step: Step, scope: Values) -> Going[None]:
        keys = tuple(scope) if step.inputs == EVERYTHING else step.inputs
        heard = self._events.heard
        if heard:
            self._events.emit(
                "operation_start", stage=stage.id, operation=step.name, stream=self.stream
            )
        began = time.perf_counter()
        values = [stage._find(scope, key, step) for key in keys]
        for key in (*step.referred, *step.measured):
            if key not in scope:
                raise PortError(f"it refers to {key!r}, and the stage holds: {listed(scope)}")
            values.append(scope[key])
        if isinstance(step, DeviceStep):
            scope.update(zip(step.written, self._defer(stage, step, keys, values), strict=True))
        else:
            assert isinstance(step, HostStep)
            scope.update(written := (yield from self._on_host(stage, step, keys, values)))
            if stage._from_json and not step.written:
                self._returned.append(written.keys())
        if heard:
            self._unfinished.append((stage, step, self.stream, began))
            if self._batch is None:
                self._settle()

    def _defer(
        self, stage: Stage | None, step: DeviceStep, keys: tuple[str, ...], values: Sequence[Any]
    ) -> list[Value]:
        runtime = self._runtime
        engine = runtime.engine_for(step.backend) if step.backend else runtime.engine
        if self._batch is not None and self._batch.engine is not engine:
            self.flush({str(k): value for k, value in enumerate(values) if value is not None})
        if self._batch is None:
            self._batch = Batch(engine)
        snapshot = self._snapshots[stage] if stage else _NO_PARAMETERS
        made = self._batch.add(stage, step, keys, values, snapshot, self.stream)
        aspect = derived_aspect(values, keeps_pixels=step.keeps_pixels)
        for value in made:
            value.pixel_aspect = aspect
        return made

    def _on_host(
        self, stage: Stage, step: HostStep, keys: tuple[str, ...], values: list[Any]
    ) -> Going[Values]:
        self.flush()
        read = len(keys) + len(step.referred)
        for k, value in enumerate(values[:read]):
            if not step.takes_frames and isinstance(next(iter(value.copies.values())), Frame):
                (values[k],) = self._defer(stage, _COLOURS, ("frame",), [value])
                self.flush({"rgb": values[k]})
        arrays = [None if value is None else value.on(None) for value in values[:read]]
        specs = [value.spec for value in values[read:]]
        given = step.given(keys, arrays, specs, self._snapshots[stage])
        if step.executor == "inline":
            written = step.run(step.function, given)
        else:
            yield step, (future := self._runtime.executors.submit(step, given))
            self._go_on()
            written = future.result()
        same = {id(array): value for array, value in zip(arrays, values, strict=False)}
        made = {key: same.get(id(data)) or Value(data) for key, data in written.items()}
        for value in made.values():
            if value.pixel_aspect == 1 and value not in values:
                value.pixel_aspect = derived_aspect(values, keeps_pixels=False)
        return made

    def _settle(self) -> None:
        """The steps and stages that have waited for a tape are complete."""
        now, unfinished, self._unfinished = time.perf_counter(), self._unfinished, []
        for stage, step, stream, began in unfinished:
            if step is None:
                self.timings[stage.id] = self.timings.get(stage.id, 0) + now - began
            if self._events.heard:
                kind, name = ("operation_complete", step.name) if step else ("stage_complete", None)
                self._events.emit(
                    kind, stage=stage.id, operation=name, stream=stream, seconds=now - began
                )

    def _go_on(self) -> None:
        if self._is_abandoned is not None and self._is_abandoned():
            raise Abandoned


def main_value(values: Values) -> Value | None:
    """What a stream gives to a merge."""
    if (name := primary(values)) is None and values:
        raise PortError(
            f"a merge takes one value of a stream: call one of {listed(values)} 'output'"
        )
    return None if name is None else values[name]


def to_the_end(going: Going[T]) -> T:
    """Where a step has gone to an executor, the run itself then waits for its result."""
    try:
        while True:
            next(going)
    except StopIteration as end:
        return end.value
