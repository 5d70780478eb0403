"""Name resolution for a stage's inputs. `run_once` and streams share these rules.

A name gets the value of that name. `input` is the previous stage's result, and an only port takes
a value that has no name of its own. Nothing else stands in for a value that is absent.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from polytape_pipeline._errors import PortError, hint, listed
from polytape_pipeline._ports import Input
from polytape_pipeline._steps.step import EVERYTHING, Step
from polytape_pipeline._values import Values, is_default_key, primary


class Binding:
    """What a stage reads from outside. With `is_open`, its steps can read past its ports.

    `names` has all that it may read other than `input`. `results` are the keys that must exist
    after its last step, which it passes through if no step writes them.
    """

    def __init__(
        self, inputs: Sequence[Input], steps: Sequence[Step], results: Sequence[str], is_open: bool
    ) -> None:
        self.has_ports, self._is_open = bool(inputs), is_open
        self._ports = ports = [port.name for port in inputs if port.asset is None]
        self._free = free = _free_keys(steps, results)
        self.takes_all = not is_open and any(step.inputs == EVERYTHING for step in steps[:1])
        self.sees_all = self.takes_all or (is_open and EVERYTHING[0] in free)
        if inputs:
            self.reads_input = "input" in ports or "input" in free
        else:
            self.reads_input = "input" in free or EVERYTHING[0] in free
        keys = [key for key in free if is_open and key not in ("input", *EVERYTHING)]
        self.names = {*ports, *keys} - {"input"}
        self._certain = {*ports, *(key for key in keys if free[key])} - {"input"}
        only = ports[0] if len(ports) == 1 and ports != ["input"] else None
        # The only port, if the steps call it `input`.
        self._alias = only if is_open and only not in free else None
        # The only port, if it takes an unnamed value. It does not if the steps read that too.
        self.only = only if self._alias or "input" not in free else None

    @property
    def takes_previous(self) -> bool:
        """Whether the previous result reaches it, other than by name or by its only port."""
        passes_through = not (self.has_ports or self._free)
        return (self.reads_input and not self._alias) or self.sees_all or passes_through

    def chains_to(self, previous: Collection[str]) -> bool:
        """Whether `input` is the previous result. If that is read by name, it is the run's."""
        main = primary(previous)
        return self._certain.isdisjoint(previous if main is None else [main])

    def scope(
        self, pool: Values, previous: Values, claimed: Collection[str], *, is_first: bool
    ) -> Values:
        """Its values where there are no connections, from all so far and the previous result.

        `claimed` has the names that any stage of the pipeline reads.
        """
        if self.takes_all and not self.has_ports:
            return dict(previous)
        main = primary(previous)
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
                f"it reads 'input', and gets {listed(previous)}: call one of those 'input' or "
                "'output', or name the stage's inputs"
            )
        scope = {} if main is None else {"input": previous[main]}
        if self.names:
            scope |= {name: pool[name] for name in self.names if name in pool}
        return scope

    def add_alias(self, scope: Values) -> None:
        """In an open stage, `input` also means its only value if no step reads that by name."""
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
            if (value := input if name == "input" else pool.get(name)) is not None:
                scope[name] = value
        if self.only and not scope and main in ("input", "output") and main not in self._certain:
            if unread := [x for x in pool if x not in claimed and not is_default_key(x)]:
                raise PortError(f"the input {self.only!r} is missing; {hint(self.only, unread)}")
            scope[self.only] = previous[main]
        if self._is_open:
            if input is not None:
                scope["input"] = input
            for key, value in pool.items():
                if key not in scope and not (self.reads_input and key == "input"):
                    scope[key] = value
        return scope


def _free_keys(steps: Sequence[Step], results: Sequence[str]) -> dict[str, bool]:
    """The keys that are read before they are written, and for each whether that is certain.

    It is not after a step whose keys are known only when it has run.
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
