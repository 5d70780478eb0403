"""A stage, and the rules by which it finds its inputs and its result."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from polytape_pipeline._asset import Asset
from polytape_pipeline._errors import PortError, listed
from polytape_pipeline._parameters import Parameter, Parameters
from polytape_pipeline._ports import Input, Output
from polytape_pipeline._steps.step import EVERYTHING, DeviceStep, Step
from polytape_pipeline._steps.tensors import Check, History
from polytape_pipeline._values import Value, Values, primary

log = logging.getLogger("polytape")

Hook = Callable[[Any], object]


class Stage:
    """Steps with their `id`, `inputs`, `outputs`, `parameters` and `assets`.

    Only `StageBuilder.build` and `load_network` make one.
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
        loose: bool = False,
    ) -> None:
        """A `loose` stage is of a network, where another value stands in for one that is absent."""
        self.id, self.inputs, self.outputs = id, tuple(inputs), tuple(outputs)
        self.parameters, self.assets = Parameters(parameters), tuple(assets)
        self._steps, self._loose = tuple(steps), loose
        self._on_start, self._on_stop = tuple(on_start), tuple(on_stop)
        self._ports = {port.name: port for port in outputs}
        self._uses = {
            step: step.uses(self.parameters._declared, self._ports)
            for step in steps
            if isinstance(step, DeviceStep)
        }
        self._input_checks = [(port, Check(port._admit)) for port in inputs]
        self._output_checks = {x.name: Check(x._admit) for x in outputs if x._is_fixed}
        self._histories = {x.name: History(x) for x in outputs if x.history}
        self._last = next((step.outputs for step in reversed(steps) if step.outputs or loose), ())
        self._written = {key for step in steps for key in step.outputs}
        self._takes_all = not loose and any(step.inputs == EVERYTHING for step in steps[:1])
        self._warned: set[str] = set()
        # For each key, the position of the last step that reads it.
        self._read_until = {key: k for k, step in enumerate(steps) for key in step.reads}
        self._read_until |= dict.fromkeys((*self._ports, *self._last), len(steps))

    def __repr__(self) -> str:
        return f"<Stage {self.id!r}: {listed(step.name for step in self._steps)}>"

    def _could_read(self, name: str) -> bool:
        """An input of the run that has this name."""
        ports = [port.name for port in self.inputs]
        return self._loose or self._takes_all or name in ("input", *ports)

    def _scope(self, pool: Values, previous: Values, *, streaming: bool) -> Values:
        """Its inputs where no connection gives them, from all values so far and the last result.

        In a network's `run_once`, a port called `input` gets the run's input, and not that result.
        """
        if self._takes_all and not self.inputs:
            return dict(previous)
        source = pool if self._loose and not streaming else previous
        first = primary(source)
        if not self._loose and len(source) > 1 and first not in ("input", "output"):
            if self._steps and not self.inputs:
                raise PortError(f"it takes one input, and gets {listed(source)}: name its inputs")
            first = None
        if not self.inputs:
            return {} if first is None else {"input": source[first]}
        names = [port.name for port in self.inputs if port.asset is None]
        scope = (
            {k: x for k, x in pool.items() if k != "input" or k in source} if self._loose else {}
        )
        for name in names:
            if (value := (source if name == "input" else pool).get(name)) is not None:
                scope[name] = value
            elif first is not None and (self._loose or _may_stand_in(first, name, names)):
                scope[name] = source[first]
                if self._loose and len(names) > 1 and name != "input":
                    self._warn(f"gets no {name!r}, and takes {first!r} for it")
        return scope

    def _find(self, scope: Values, key: str, step: Step) -> Value | None:
        """A step's input. None is an optional one that is absent."""
        if (value := scope.get(key)) is not None:
            return value
        if self._loose and scope:
            other = _stand_in(scope) or next(reversed(scope))
            if key != "input":
                self._warn(f"holds no {key!r}, and reads {other!r} for it")
            return scope[other]
        if step.takes_absent and any(port.name == key for port in self.inputs):
            return None
        raise PortError(f"it reads {key!r}, and the stage holds: {listed(scope)}")

    def _wanted(self, scope: Values, position: int) -> list[Value]:
        """What the steps from this one on, or the result, may still need."""
        until = self._read_until
        if until.get(EVERYTHING[0], -1) >= position:
            return list(scope.values())
        keys = [key for key in scope if until.get(key, -1) >= position]
        if scope and (self._loose or not self._last):
            keys += filter(None, [_stand_in(scope), next(iter(scope)), next(reversed(scope))])
        return [scope[key] for key in keys]

    def _result(self, scope: Values) -> Values:
        if len(self.outputs) > 1:
            if missing := [name for name in self._ports if name not in scope]:
                raise PortError(f"it must give {missing[0]!r}, and holds: {listed(scope)}")
            return {name: scope[name] for name in self._ports}
        name = self.outputs[0].name if self.outputs else "output"
        if self.outputs and name in scope and (self._loose or name in self._written):
            return {name: scope[name]}
        for key in self._last:
            if key in scope:
                return {name: scope[key]}
        if not scope:
            return {}
        other = _stand_in(scope) or next(iter(scope))
        if self._last and other != "output":
            self._warn(f"has not written {self._last[0]!r}, and gives {other!r} for it")
        return {name: scope[other]}

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("the stage %r %s", self.id, message)


def _may_stand_in(key: str, port: str, ports: Sequence[str]) -> bool:
    """A value that no port claims goes to `input` or an only port. No stream goes for another."""
    is_only = len(ports) == 1 and not key.startswith("stream_")
    return key not in ports and (port == "input" or is_only)


def _stand_in(scope: Values) -> str | None:
    """`output`, or else the highest `temp_N`."""
    if "output" in scope:
        return "output"
    numbered = [key for key in scope if re.fullmatch(r"temp_[0-9]{1,18}", key)]
    return max(numbered, key=lambda key: int(key[5:]), default=None)
