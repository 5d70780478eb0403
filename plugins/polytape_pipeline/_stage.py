"""The `Stage` class, and the rules that select a stage's result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from polytape_pipeline._asset import Asset
from polytape_pipeline._binding import Binding
from polytape_pipeline._errors import PortError, join_names, suggestion
from polytape_pipeline._parameters import Parameter, Parameters
from polytape_pipeline._ports import Input, Output
from polytape_pipeline._steps.step import ALL_KEYS, DeviceStep, Step
from polytape_pipeline._steps.tensors import Check, History
from polytape_pipeline._values import Value, Values, is_default_key, primary_key

Hook = Callable[[Any], object]


class Stage:
    """A sequence of steps, created by `StageBuilder.build` or `load_network`.

    Attributes:
        id: The stage's id.
        inputs: Its `Input` ports.
        outputs: Its `Output` ports.
        parameters: Its `Parameters`, which can be changed at any time.
        assets: The assets that it declares.
    """

    def __init__(
        self,
        id: str,
        steps: Sequence[Step],
        *,
        inputs: Sequence[Input],
        outputs: Sequence[Output],
        parameters: Iterable[Parameter],
        assets: Sequence[Asset] = (),
        on_start: Sequence[Hook] = (),
        on_stop: Sequence[Hook] = (),
        from_json: bool = False,
    ) -> None:
        # The steps of a stage from JSON may read any earlier value, not only its ports.
        self.id, self.inputs, self.outputs = id, tuple(inputs), tuple(outputs)
        self.parameters, self.assets = Parameters(parameters), tuple(assets)
        self._steps, self._from_json = tuple(steps), from_json
        self._on_start, self._on_stop = tuple(on_start), tuple(on_stop)
        self._ports = {port.name: port for port in outputs}
        self._uses = {
            step: step.uses(self.parameters._declared, self._ports)
            for step in steps
            if isinstance(step, DeviceStep)
        }
        self._input_checks = [(port, Check(port._check_spec)) for port in inputs]
        self._output_checks = {x.name: Check(x._check_spec) for x in outputs if x._is_fixed}
        self._histories = {x.name: History(x) for x in outputs if x.history}
        self._result_names = tuple(self._ports) or ("output",)
        self._last = next((step.written for step in reversed(steps) if step.written), ())
        self._written = {key for step in steps for key in step.written}
        self._last_key = self._choose_last_key()
        needed = self._result_names if len(outputs) > 1 else ()
        self._binding = Binding(inputs, steps, needed, is_open=from_json)
        # For each key, the position of the last step that reads it.
        self._read_until = {key: k for k, step in enumerate(steps) for key in step.reads}
        self._read_until |= dict.fromkeys((*self._ports, *self._last), len(steps))

    def __repr__(self) -> str:
        return f"<Stage {self.id!r}: {join_names(step.name for step in self._steps)}>"

    def _choose_last_key(self) -> str | None:
        """Return the key of the last result, or None if it is absent or not named as the port."""
        declared = next((step.outputs for step in reversed(self._steps) if step.written), ())
        key = next((key for key in (*declared, *self._last) if key in self._last), None)
        if key is None or is_default_key(key) or self._result_names[0] in (key, "output"):
            return key
        return None

    def _could_read(self, name: str) -> bool:
        """Return whether the stage could read a run input with this name."""
        return self._from_json or self._binding.takes_all or name in ("input", *self._binding.names)

    def _find(self, scope: Values, key: str, step: Step) -> Value | None:
        """Look up a step's input. Return None for a missing optional one."""
        if (value := scope.get(key)) is not None:
            return value
        if step.accepts_missing and any(port.name == key for port in self.inputs):
            return None
        raise PortError(f"the step reads {key!r}, but the stage has only: {join_names(scope)}")

    def _live_values(self, scope: Values, position: int) -> list[Value]:
        """Return the values that are live at the step `position`."""
        until = self._read_until
        if until.get(ALL_KEYS[0], -1) >= position or not self._last:
            return list(scope.values())
        return [value for key, value in scope.items() if until.get(key, -1) >= position]

    def _result(self, scope: Values, returned: Sequence[Collection[str]]) -> Values:
        """Select the outputs. `returned` has the keys from each CPU op without `output_keys`."""
        if len(self.outputs) > 1:
            if missing := [name for name in self._ports if name not in scope]:
                raise PortError(
                    f"the stage must produce {missing[0]!r}, but has only: {join_names(scope)}"
                )
            return {name: scope[name] for name in self._ports}
        name = self._result_names[0]
        if self.outputs and (name in self._written or any(name in keys for keys in returned)):
            return {name: scope[name]}
        last = next((keys for keys in reversed(returned) if keys), None) if returned else None
        if last and (not self._last or (returned[-1] and not self._steps[-1].written)):
            key = primary_key(last)
            is_only = name == "output" and not self._last
            if key is None or not (is_default_key(key) or is_only):
                raise PortError(
                    f"the stage must produce {name!r}, but its last step returned "
                    f"{join_names(last)}: name the result in output_keys"
                )
            return {name: scope[key]}
        if self._last_key is not None:
            return {name: scope[self._last_key]}
        if self._last:
            raise PortError(f"no step writes {name!r}; {suggestion(name, self._written)}")
        if not scope:
            return {}
        return {name: scope[name] if self.outputs and name in scope else next(iter(scope.values()))}
