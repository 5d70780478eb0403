"""Finds out which kernel a static plan would take for a dynamic body, at sample sizes."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import NamedTuple

from polytape._base.errors import CompileError
from polytape._compiler.launch.lower import LoweredCandidate
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.examples import Domain
from polytape._compiler.tuning.select import Selection
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

_ELEMENTS = [2 ** (13.5 + i / 4) for i in range(45)]
_MEAN, _SPREAD = 64, 4  # Before scaling, a dimension is up to so many doublings from the mean.


class Sample(NamedTuple):
    """Sizes, with the kind of their best candidate, and its time if it has a cost model."""

    sizes: Sizes
    kind: str
    time: float | None


def kind_of(candidate: Candidate | LoweredCandidate) -> str:
    """Return the family of its cost model, or else its name."""
    return candidate.cost_model.family if candidate.cost_model else candidate.name


def samples_of(
    body: Graph, domain: Domain, work: int, target: Target, options: Options, *, is_skewed: bool
) -> Iterator[Sample]:
    """Yield samples from small to large `work`. If `is_skewed`, their proportions vary too."""
    rng, spread = random.Random(0), _SPREAD if is_skewed else 0
    for elements in _ELEMENTS * (2 if is_skewed else 1):
        start = {x.name: target.sizes[x.name] for x in body.variables}
        start |= {x: int(_MEAN * 2 ** rng.uniform(-spread, spread)) for x in sorted(domain.scaled)}
        sizes = domain.grown(start, domain.scaled, work, elements)
        if sizes not in domain:
            continue
        try:
            offered = Selection(specialize(body, sizes), target, options).offered
        except CompileError:  # The template does not take these sizes.
            continue
        for best in offered[:1]:
            yield Sample(sizes, kind_of(best), best.cost_model and best.cost_model.time())
