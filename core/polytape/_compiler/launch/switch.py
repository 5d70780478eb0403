"""The run-time choice among the versions of a dynamic task's kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polytape._base.symbolic.codegen import evaluator
from polytape._base.symbolic.guards import Guard


class Version(NamedTuple):
    """Where some kernels for a dynamic task are right, and where they are good.

    Attributes:
        examples: Values of the switch's features, at which it or its family is the best choice.
        family: The name of its cost model, if it has one.
        time: What that model predicts, as an expression of the sizes.
    """

    guards: tuple[Guard, ...]
    examples: tuple[tuple[int, ...], ...]
    family: str | None = None
    time: float | None = None


@dataclass(frozen=True, eq=False)
class Switch:
    """A task's versions, and its `features`: the sizes of its tensors."""

    features: tuple[int, ...]
    versions: tuple[Version, ...]

    def choose(self, sizes: Mapping[str, int], known: dict[Any, Any]) -> int | None:
        """Return a version whose guards hold, if there is any.

        The nearest example decides for a version, or for a family. Of that, the fastest is taken.
        """
        for number in self._ranked(sizes) if len(self.versions) > 1 else range(len(self.versions)):
            if all(guard.holds(sizes, known) for guard in self.versions[number].guards):
                return number
        return None

    def _ranked(self, sizes: Mapping[str, int]) -> list[int]:
        values, count = self._evaluate(sizes), len(self.features)
        point, times = logarithms(values[:count]), values[count:]
        keys: dict[int, tuple[float, float]] = {}
        for members, examples in self._families:
            nearest = min([math.dist(point, x) for x in examples], default=math.inf)
            keys |= {number: (nearest, times[number]) for number in members}
        return sorted(keys, key=keys.__getitem__)

    @functools.cached_property
    def _evaluate(self) -> Callable[[Mapping[str, int]], list[Any]]:
        return evaluator([*self.features, *(x.time if x.family else 0.0 for x in self.versions)])

    @functools.cached_property
    def _families(self) -> list[tuple[list[int], list[list[float]]]]:
        """The numbers and the examples of each family. A version without one stands alone."""
        found: dict[object, tuple[list[int], list[list[float]]]] = {}
        for number, version in enumerate(self.versions):
            members, examples = found.setdefault(version.family or number, ([], []))
            members.append(number)
            examples += map(logarithms, version.examples)
        return list(found.values())


def logarithms(features: Sequence[int]) -> list[float]:
    """Return the coordinates in which distances between sizes are measured."""
    return [math.log(max(x, 1)) for x in features]
