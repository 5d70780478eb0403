"""Kernel selection: ranks the candidates for a task's body, and picks the best one that works."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from polytape._base.errors import CompileError
from polytape._base.symbolic.guards import Guards, NeedsValue, PlanGuards
from polytape._compiler.launch.lower import LoweredCandidate, lower
from polytape._compiler.target import Options, Target
from polytape._tape.graph import Graph
from polytape._templates import portable_candidates
from polytape._templates.candidate import Candidate


class Selection:
    """The candidates for one body. Each is lowered only when it is needed.

    Attributes:
        offered: All candidates: those that a plugin prefers, then the portable ones in the order of
            their templates' estimates, then the plugins' others.
        from_plugins: Those of them that plugins offered.
        refused: The error of each candidate that the dialect or the driver refused, by name.
        ranked: The candidates in the order in which they are tried.
        needed_values: The dimensions that would have to be static for some of them.
    """

    def __init__(
        self, body: Graph, target: Target, options: Options, guards: Guards | None = None
    ) -> None:
        """`guards` are those under which the body of a dynamic task is planned."""
        self.body, self._spec, self._options = body, target.spec, options
        self.from_plugins = target.plugin_candidates(body)
        candidates = [*portable_candidates(body, target.spec), *self.from_plugins]
        self.offered = sorted(candidates, key=lambda candidate: not candidate.preferred)
        self.refused: dict[str, CompileError] = {}
        self.ranked = list(self.offered)
        self._lowered: dict[Candidate, LoweredCandidate | CompileError] = {}
        self.needed_values: set[str] = set()
        self._guards = guards
        if options.candidate is not None:
            self.prefer(options.candidate)

    @property
    def names(self) -> list[str]:
        return [candidate.name for candidate in self.offered]

    @property
    def forced_is_refused(self) -> bool:
        """Whether the candidate that the options ask for was refused, so nothing may replace it."""
        return self._options.candidate in self.refused

    def best(self) -> LoweredCandidate | CompileError:
        """Return the best candidate that fits the device, or else the error of the first."""
        if not self.ranked:
            return CompileError("the op has no kernel")
        return next(self.fitting(self.ranked), None) or self._lowered[self.ranked[0]]

    def fitting(self, candidates: Iterable[Candidate]) -> Iterator[LoweredCandidate]:
        """Lower the candidates one at a time, and yield those that fit the device."""
        for candidate in candidates:
            if candidate not in self._lowered:
                self._lowered[candidate] = self._lower(candidate)
            lowered = self._lowered[candidate]
            if isinstance(lowered, LoweredCandidate):
                yield lowered

    def prefer(self, name: str) -> None:
        self.ranked.sort(key=lambda candidate: candidate.name != name)

    def refuse(self, lowered: LoweredCandidate, error: CompileError) -> None:
        """Drop a candidate that the dialect or the driver has refused."""
        for candidate in [c for c, found in self._lowered.items() if found is lowered]:
            self._lowered[candidate] = self.refused[candidate.name] = error
            if candidate.name == self._options.candidate:  # No other may stand in for it.
                self.ranked = [candidate]

    def _lower(self, candidate: Candidate) -> LoweredCandidate | CompileError:
        try:
            if self._guards is None:
                return lower(self.body, candidate, self._spec, any_size=self._options.any_size)
            with PlanGuards().active() as guards:  # Only the chosen candidate's guards will count.
                guards.found |= self._guards.found
                return replace(lower(self.body, candidate, self._spec), guards=guards)
        except NeedsValue as error:
            self.needed_values |= error.names
            return CompileError(str(error))
        except CompileError as error:
            return error
