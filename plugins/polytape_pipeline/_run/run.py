"""One pass of a frame through the stages.

Device steps are not executed one by one. They accumulate in a batch, which runs as one tape when
the host needs a result.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from polytape_media import Frame
from polytape_pipeline import _parameters
from polytape_pipeline._errors import PortError, join_names
from polytape_pipeline._parameters import Snapshot
from polytape_pipeline._ports import Input
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._run.tape_cache import Batch
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.step import ALL_KEYS, DeviceStep, HostStep, Step
from polytape_pipeline._steps.tensors import Check, Stack, ToRgb
from polytape_pipeline._values import Value, Values, derived_aspect, primary_key

T = TypeVar("T")
# A generator that suspends when a step is submitted to an executor. Resume it when the future is
# done.
Resumable = Generator[tuple[Step, Future], None, T]

_NO_PARAMETERS = Snapshot({})
_STACK, _TO_RGB = Stack("stack", ["*"], ["stack"]), ToRgb("colours", ["frame"], ["rgb"])


class Aborted(BaseException):
    """Unwinds a run when the pipeline stops in the middle of a frame."""


class Run:
    """The state of one pass through the stages.

    Attributes:
        stage: The current stage.
        step: The current step.
        kept: The outputs to store for `Pipeline.latest`, by stage and stream.
    """

    def __init__(
        self, runtime: Runtime, plan: Plan, is_aborted: Callable[[], bool] | None = None
    ) -> None:
        self._runtime, self._plan, self._events = runtime, plan, runtime.events
        self._is_aborted, self._streaming = is_aborted, is_aborted is not None
        with _parameters.update_lock:
            self._snapshots = {stage: stage.parameters._snapshot for stage in plan.stages}
        self._batch: Batch | None = None
        self._unfinished: list[tuple[Stage, Step | None, str | None, float]] = []
        self._live_scopes: list[Values] = []
        # Stage results since the last flush, the only ones that can be pending: those to store for
        # `latest`, and those that feed connections.
        self._to_keep: list[Values] = []
        self._to_feed: list[Values] = []
        self._scope: Values = {}
        self._position = 0
        # Keys returned by steps that declare no outputs.
        self._returned: list[Collection[str]] = []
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
                found[name].pixel_aspect = derived_aspect(values, keeps_pixel_aspect=True)
            else:
                (found[name],) = self._add_to_batch(None, _STACK, ("*",) * len(values), values)
        return found

    def run_per_stream(self, inputs: Values, stream: str | None) -> Resumable[Values]:
        """Run the stages before the merge for one stream."""
        self.stream = stream
        if self._plan.optional:
            self._plan.check_names(inputs)
        if self._plan.feeds:
            result = yield from self._run_connected(inputs)
        else:
            result = yield from self._run_in_order(self._plan.per_stream, inputs)
        self._live_scopes.append(result)
        return result

    def run_merged(self, inputs: Values) -> Resumable[Values]:
        """Run the stages from the merge onward."""
        self.stream = None
        self.flush(inputs)
        return (yield from self._run_in_order(self._plan.merged, inputs))

    def run_all(self, inputs: Values) -> Resumable[Values]:
        """Run all stages. For a merge, an input called `stream_<id>` is that stream's frame."""
        frames = {name: x for name, x in inputs.items() if name.startswith("stream_")}
        if self._plan.merged and frames:
            others = {name: x for name, x in inputs.items() if name not in frames}
            for name, value in frames.items():
                outputs = yield from self.run_per_stream(
                    {"input": value, **others}, name[len("stream_") :]
                )
                frames[name] = main_value(outputs) or value
            result = yield from self.run_merged(frames)
        else:
            result = yield from self.run_per_stream(inputs, None)
            if self._plan.merged:
                result = yield from self.run_merged(result if self._plan.per_stream else inputs)
        self.finish(result)
        return result

    def finish(self, result: Values) -> None:
        self._live_scopes = []
        self.flush(result)
        for values in (result, *self.kept.values()):
            for value in values.values():
                value.take_ownership(self._runtime.shader_engine)

    def flush(self, also: Values | None = None) -> None:
        """Execute the batched device steps, computing only the values that are still live."""
        if (batch := self._batch) is not None:
            self._batch = None
            try:
                self._runtime.tapes.run(batch, self._live_values(also or {}))
            except BaseException:
                first = next((node for node in batch.nodes if node.stage), batch.nodes[0])
                self.stage = (batch.failed or first).stage
                self.step = batch.failed.step if batch.failed else None
                raise
            if self._runtime.benchmark:
                batch.engine.synchronize()
        self._to_keep, self._to_feed = [], []
        self._emit_completions()

    def report(self, error: BaseException) -> None:
        """Emit the error events, and add a note to the error that names its stage and step."""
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

    def _live_values(self, also: Values) -> Iterator[Value]:
        for values in (also, *self._live_scopes, *self._to_keep, *self._to_feed):
            yield from values.values()
        if self._scope and self.stage is not None:
            yield from self.stage._live_values(self._scope, self._position)

    def _run_in_order(self, routes: Sequence[Route], inputs: Values) -> Resumable[Values]:
        pool, result, claimed = dict(inputs), inputs, self._plan.claimed
        self._live_scopes.append(pool)
        for route in routes:
            if route.takes(self.stream):
                stage = self.stage = route.stage
                only = stage._binding.only
                if stage in self._plan.sole_readers and only in pool:
                    raise PortError(
                        f"the stage gets {only!r} by name, so nothing reads the result of the "
                        f"stage {self._plan.sole_readers[stage].id!r}: give this stage an 'input' "
                        "port too",
                        "STAGE_RESULT_UNUSED",
                    )
                scope = stage._binding.scope(pool, result, claimed, is_first=result is inputs)
                result = (yield from self._run_stage(stage, scope)) or result
                pool.update(result)
        self._live_scopes.pop()
        return (
            {"output": inputs["input"]} if result is inputs and [*inputs] == ["input"] else result
        )

    def _run_connected(self, inputs: Values) -> Resumable[Values]:
        outputs: dict[str, Values] = {}  # By stage id. Skipped stages have no entry.
        result: Values = {}
        self._live_scopes.append(inputs)
        for route in self._plan.per_stream:
            scope = (
                self._connected_inputs(route.stage, inputs, outputs)
                if route.takes(self.stream)
                else None
            )
            result = {}
            if scope is not None:
                result = outputs[route.stage.id] = yield from self._run_stage(route.stage, scope)
                self._to_feed.append(result)
        self._live_scopes.pop()
        self._to_feed = []
        return result

    def _connected_inputs(
        self, stage: Stage, inputs: Values, outputs: dict[str, Values]
    ) -> Values | None:
        """Return a connected stage's inputs, or None if the frame skipped one of its sources."""
        feeds = self._plan.feeds.get(stage.id, [])
        scope = {x.name: inputs[x.name] for x in stage.inputs if x.name in inputs}
        for feed in feeds:
            if feed.source not in outputs:
                return None
            if feed.output not in outputs[feed.source]:
                self.stage = stage
                raise PortError(f"the stage {feed.source!r} did not produce {feed.output!r}")
            scope[feed.input] = outputs[feed.source][feed.output]
        return scope if feeds or stage.inputs else dict(inputs)

    def _run_stage(self, stage: Stage, scope: Values) -> Resumable[Values]:
        start_time, listeners_by_kind = time.perf_counter(), self._events.listeners_by_kind
        self.stage, self.step, self._scope, self._position = stage, None, scope, 0
        self._raise_if_aborted()
        if listeners_by_kind:
            self._events.emit("stage_start", stage=stage.id, stream=self.stream)
        if stage.inputs:
            self._check_inputs(stage, scope)
        if stage._from_json and "input" not in scope:
            stage._binding.add_alias(scope)
        for self._position, step in enumerate(stage._steps):
            self.step = step
            yield from self._run_step(stage, step, scope)
            self._raise_if_aborted()
        self.step, self._position = None, len(stage._steps)
        result = self._scope = stage._result(scope, self._returned)
        self._returned.clear()
        for name, value in list(result.items()) if stage.outputs else ():
            if name in stage._output_checks:
                self._check(stage, stage._output_checks[name], value)
            if name in stage._histories:
                (result[name],) = self._add_to_batch(
                    stage, stage._histories[name], (name,), [value]
                )
        self._scope = {}
        if self._runtime.keep is None or stage.id in self._runtime.keep:
            self.kept[stage.id, self.stream] = result
            self._to_keep.append(result)
        self._unfinished.append((stage, None, self.stream, start_time))
        if self._batch is None or self._runtime.benchmark:
            self.flush(result)
        self.stage = None
        return result

    def _check_inputs(self, stage: Stage, scope: Values) -> None:
        for port, check in stage._input_checks:
            if port.asset is not None and (port.required or self._expects(port.asset)):
                scope[port.name] = self._asset(port, port.asset)
            if port.name in scope:
                self._check(stage, check, scope[port.name])
            elif port.required:
                available = self._live_scopes[-1]
                raise PortError(
                    f"the input {port.name!r} is missing; available: {join_names(available)}"
                )

    def _expects(self, asset: str) -> bool:
        """Return whether an optional asset is loaded, or would be if the pipeline were started."""
        assets, started = self._runtime.assets, self._runtime.links.started
        if asset in assets:
            return True
        declared = assets._declared.get(asset)
        is_stopped = not self._streaming and (started is None or started.is_stopping)
        return is_stopped and declared is not None and declared.strategy == "preload"

    def _asset(self, port: Input, name: str) -> Value:
        """Load a port's asset. Flat data is reshaped, and any other array keeps its shape."""
        tensor = self._runtime.assets.tensor(name, port.dtype, device=self._runtime.engine)
        if port.shape is not None and (tensor.ndim <= 1 or tensor.size == 1):
            tensor = tensor.reshape([-1 if size is None else size for size in port.shape])
        return Value(tensor)

    def _check(self, stage: Stage, check: Check, value: Value) -> None:
        if value.pending:
            assert self._batch is not None
            self._batch.add(stage, check, check.inputs, [value], self._snapshots[stage], None)
        else:
            check.check_spec(value.spec)

    def _run_step(self, stage: Stage, step: Step, scope: Values) -> Resumable[None]:
        keys = tuple(scope) if step.inputs == ALL_KEYS else step.inputs
        listeners_by_kind = self._events.listeners_by_kind
        if listeners_by_kind:
            self._events.emit(
                "operation_start", stage=stage.id, operation=step.name, stream=self.stream
            )
        start_time = time.perf_counter()
        values = [stage._find(scope, key, step) for key in keys]
        for key in (*step.tensor_refs, *step.shape_refs):
            if key not in scope:
                raise PortError(
                    f"an argument refers to {key!r}, but the stage has only: {join_names(scope)}"
                )
            values.append(scope[key])
        if isinstance(step, DeviceStep):
            scope.update(
                zip(step.written, self._add_to_batch(stage, step, keys, values), strict=True)
            )
        else:
            assert isinstance(step, HostStep)
            written = yield from self._run_on_host(stage, step, keys, values)
            scope.update(written)
            if stage._from_json and not step.written:
                self._returned.append(written.keys())
        if listeners_by_kind:
            self._unfinished.append((stage, step, self.stream, start_time))
            if self._batch is None:
                self._emit_completions()

    def _add_to_batch(
        self, stage: Stage | None, step: DeviceStep, keys: tuple[str, ...], values: Sequence[Any]
    ) -> list[Value]:
        runtime = self._runtime
        engine = runtime.engine_for(step.backend) if step.backend else runtime.engine
        if self._batch is not None and self._batch.engine is not engine:
            self.flush({str(k): value for k, value in enumerate(values) if value is not None})
        if self._batch is None:
            self._batch = Batch(engine)
        snapshot = self._snapshots[stage] if stage else _NO_PARAMETERS
        results = self._batch.add(stage, step, keys, values, snapshot, self.stream)
        aspect = derived_aspect(values, keeps_pixel_aspect=step.keeps_pixel_aspect)
        for value in results:
            value.pixel_aspect = aspect
        return results

    def _run_on_host(
        self, stage: Stage, step: HostStep, keys: tuple[str, ...], values: list[Any]
    ) -> Resumable[Values]:
        self.flush()
        read = len(keys) + len(step.tensor_refs)
        for k, value in enumerate(values[:read]):
            if not step.takes_frames and isinstance(next(iter(value.copies.values())), Frame):
                (values[k],) = self._add_to_batch(stage, _TO_RGB, ("frame",), [value])
                self.flush({"rgb": values[k]})
        arrays = [None if value is None else value.on(None) for value in values[:read]]
        specs = [value.spec for value in values[read:]]
        call = step.bind(keys, arrays, specs, self._snapshots[stage])
        if step.executor == "inline":
            written = step.run(step.function, call)
        else:
            future = self._runtime.executors.submit(step, call)
            yield step, future
            self._raise_if_aborted()
            written = future.result()
        same = {id(array): value for array, value in zip(arrays, values, strict=False)}
        results = {key: same.get(id(data)) or Value(data) for key, data in written.items()}
        for value in results.values():
            if value.pixel_aspect == 1 and value not in values:
                value.pixel_aspect = derived_aspect(values, keeps_pixel_aspect=False)
        return results

    def _emit_completions(self) -> None:
        """Record timings and emit completion events for the steps and stages of the last tape."""
        now, unfinished, self._unfinished = time.perf_counter(), self._unfinished, []
        for stage, step, stream, start_time in unfinished:
            if step is None:
                self.timings[stage.id] = self.timings.get(stage.id, 0) + now - start_time
            if self._events.listeners_by_kind:
                kind, name = ("operation_complete", step.name) if step else ("stage_complete", None)
                self._events.emit(
                    kind, stage=stage.id, operation=name, stream=stream, seconds=now - start_time
                )

    def _raise_if_aborted(self) -> None:
        if self._is_aborted is not None and self._is_aborted():
            raise Aborted


def main_value(values: Values) -> Value | None:
    """Return the value that a stream contributes to a merge."""
    name = primary_key(values)
    if name is None and values:
        raise PortError(
            f"a merge takes one value of a stream: call one of {join_names(values)} 'output'"
        )
    return None if name is None else values[name]


def run_to_completion(coroutine: Resumable[T]) -> T:
    """Drive a run on the calling thread, blocking on each executor's result."""
    try:
        while True:
            next(coroutine)
    except StopIteration as end:
        return end.value
