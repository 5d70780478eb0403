"""Name resolution for a stage's inputs, shared by `run_once` and streams.

A port gets the value with the same name. `input` is the previous stage's result, and a stage's only
port also accepts an unnamed value. No other value is ever substituted for a missing one.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from polytape_pipeline._errors import PortError, join_names, suggestion
from polytape_pipeline._ports import Input
from polytape_pipeline._steps.step import ALL_KEYS, Step
from polytape_pipeline._values import Values, is_default_key, primary_key


class Binding:
    """Resolves the names that a stage reads from outside to values of the run.

    Args:
        inputs: The stage's input ports.
        steps: The stage's steps.
        results: Keys that must exist after the last step. If no step writes one, it is passed
            through from outside.
        is_open: Whether the steps may read values that are not ports, as in a JSON network.

    Attributes:
        names: Every name other than `input` that the stage may read.
    """

    def __init__(
        self, inputs: Sequence[Input], steps: Sequence[Step], results: Sequence[str], is_open: bool
    ) -> None:
        self.has_ports, self._is_open = bool(inputs), is_open
        self._ports = ports = [port.name for port in inputs if port.asset is None]
        self._free = free = _free_keys(steps, results)
        self.takes_all = not is_open and any(step.inputs == ALL_KEYS for step in steps[:1])
        self.sees_all = self.takes_all or (is_open and ALL_KEYS[0] in free)
        if inputs:
            self.reads_input = "input" in ports or "input" in free
        else:
            self.reads_input = "input" in free or ALL_KEYS[0] in free
        keys = [key for key in free if is_open and key not in ("input", *ALL_KEYS)]
        self.names = {*ports, *keys} - {"input"}
        self._certain = {*ports, *(key for key in keys if free[key])} - {"input"}
        only = ports[0] if len(ports) == 1 and ports != ["input"] else None
        # The stage's only port, if the steps refer to it as `input`.
        self._alias = only if is_open and only not in free else None
        # The stage's only port, if it accepts an unnamed value. It does not when the steps read
        # both the port and `input`.
        self.only = only if self._alias or "input" not in free else None

    @property
    def takes_previous(self) -> bool:
        """Whether the stage reads the previous result other than by name or via its only port."""
        passes_through = not (self.has_ports or self._free)
        return (self.reads_input and not self._alias) or self.sees_all or passes_through

    def chains_to(self, previous: Collection[str]) -> bool:
        """Return whether `input` means the previous result.

        If the stage reads that result by name, `input` means the run's input instead.
        """
        main = primary_key(previous)
        return self._certain.isdisjoint(previous if main is None else [main])

    def scope(
        self, pool: Values, previous: Values, claimed: Collection[str], *, is_first: bool
    ) -> Values:
        """Return the stage's inputs in a pipeline without connections.

        Args:
            pool: The run's inputs and all outputs so far.
            previous: The previous stage's result.
            claimed: The names that any stage of the pipeline reads.
            is_first: Whether `previous` is the run's inputs.
        """
        if self.takes_all and not self.has_ports:
            return dict(previous)
        main = primary_key(previous)
        if "input" in previous and (is_first or self.has_ports):
            main = "input"
        elif is_first and main in claimed:
            main = None
        if self.has_ports:
            return self._scope_of_ports(pool, previous, main, claimed, is_first=is_first)
        if not (is_first or self.chains_to(previous)):
            return {name: pool[name] for name in ("input", *self.names) if name in pool}
        if main is None and previous and self.reads_input:
            raise PortError(
                f"the stage reads 'input' but got {join_names(previous)}: call one of those "
                "'input' or 'output', or name the stage's inputs"
            )
        scope = {} if main is None else {"input": previous[main]}
        if self.names:
            scope |= {name: pool[name] for name in self.names if name in pool}
        return scope

    def add_alias(self, scope: Values) -> None:
        """Bind `input` to an open stage's only value, unless a step reads that value by name."""
        if "input" in self._free and (self._alias or len(scope) == 1):
            name = self._alias or next(iter(scope))
            if name in scope and name not in self._free:
                scope["input"] = scope[name]

    def _scope_of_ports(
        self,
        pool: Values,
        previous: Values,
        main: str | None,
        claimed: Collection[str],
        *,
        is_first: bool,
    ) -> Values:
        input = None
        if self.reads_input and (is_first or not self._alias):
            if main == "input" or not self.chains_to(previous):
                input = pool.get("input")
            elif main is not None:
                input = previous[main]
        scope = {}
        for name in self._ports:
            value = input if name == "input" else pool.get(name)
            if value is not None:
                scope[name] = value
        if self.only and not scope and main in ("input", "output") and main not in self._certain:
            if unread := [x for x in pool if x not in claimed and not is_default_key(x)]:
                raise PortError(
                    f"the input {self.only!r} is missing; {suggestion(self.only, unread)}"
                )
            scope[self.only] = previous[main]
        if self._is_open:
            if input is not None:
                scope["input"] = input
            for key, value in pool.items():
                if key not in scope and not (self.reads_input and key == "input"):
                    scope[key] = value
        return scope


def _free_keys(steps: Sequence[Step], results: Sequence[str]) -> dict[str, bool]:
    """Map each key that is read before it is written to whether that is known for certain.

    It is uncertain after a step whose output keys are known only at run time.
    """
    free: dict[str, bool] = {}
    written: set[str] = set()
    is_certain = True
    for reads, writes in [*((step.reads, step.written) for step in steps), (results, ())]:
        for key in reads:
            if key not in written:
                free.setdefault(key, is_certain)
        written.update(writes)
        is_certain = is_certain and bool(writes)
    return free
