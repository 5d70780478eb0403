"""Multi-versioning: a dynamic task gets kernels for several ranges of sizes, in one compilation.

    matmul(float16[rows, 768], w)    ->    small tiles with split-K, near 43 rows
                                           128 by 64 tiles, near 341 rows
                                           128 by 256 tiles, near 10,923 rows

A run takes the version whose example is nearest, among those whose guards hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from polytape._base.errors import CompileError
from polytape._base.op import Contraction
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import Guard, NeedsValue, PlanGuards
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import evaluate, hint, is_size, size_of, terms_of, variables_in
from polytape._compiler.launch.lower import LoweredCandidate, VersionedCandidate
from polytape._compiler.launch.plan import Switch, Version, distance
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.examples import Domain, largest_tensor, with_variables
from polytape._compiler.tuning.select import Selection
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part
from polytape._templates.fused import anchors

# The sizes of a task's result, or of a reduction's operand, that get versions.
_GPU_ELEMENTS, _CPU_ELEMENTS = (2**15, 2**18, 2**20.5, 2**23), (2**10, 2**20)
_MAX_DISTANCE = math.log(8)  # A first call further than this from all examples gets a version.
_MAX_SKEWED = 3  # So many dimensions get an example in which only they are large.
_ALIGNMENT = 8
_GEMM_STEP, _MAX_GEMM_VERSIONS = 1 / 3, 10
_GEMM_EXPONENTS = [24.5 - i * _GEMM_STEP for i in range(34)]  # Of the size of the result.
_GEMM_MARGINS = 1.25, 1.15, 1.08  # Over the best estimate. The worst gaps get versions first.


@dataclass(eq=False)
class _Version:
    selection: Selection
    key: tuple[frozenset[str], object]  # The aligned dimensions, and the outline.
    examples: list[Sizes] = field(default_factory=list)

    def covers(self, sizes: Mapping[str, int]) -> bool:
        best = self.selection.best()
        known: dict[object, int] = {}
        return isinstance(best, LoweredCandidate) and all(
            guard.holds(sizes, known) for guard in _guards_of(best)
        )


class DynamicSelection(Selection):
    """The versions of a body that has dynamic sizes. One of them always covers `target.sizes`.

    Raises:
        NeedsValue: Only static sizes would give the body a kernel.
    """

    def __init__(self, body: Graph, target: Target, options: Options) -> None:
        self.body, self._target, self._options = body, target, options
        self.refused = {}
        self._versions: list[_Version] = []
        self._best: LoweredCandidate | CompileError | None = None
        self._domain = Domain(body, target.conditions)
        self._first_call = {x.name: target.sizes[x.name] for x in body.variables}
        counts = (
            poly.divide(p, poly.constant(math.gcd(*(c for _, c in p))))[0]
            for p in self._dynamic_sizes()
        )
        self._features = tuple(map(size_of, dict.fromkeys(counts)))
        if self._add(self._first_call, only_offer=True):
            for sizes, aligned in self._examples():
                self._add(sizes, aligned=aligned)
            self._refine_gemm()

    def _dynamic_sizes(self) -> Iterator[poly.Polynomial]:
        return (terms_of(spec.size) for spec in self.body.values if is_size(spec.size))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for x in self._versions for name in x.selection.names))

    def best(self) -> LoweredCandidate | CompileError:
        if self._best is None:
            self._best = self._complete()
        return self._best

    def refuse(self, lowered: LoweredCandidate, error: CompileError) -> None:
        for version in self._versions:
            for own in lowered.versions:
                version.selection.refuse(own, error)
            self.refused |= version.selection.refused
        self._best = None

    def _examples(self) -> Iterator[tuple[Sizes, frozenset[str]]]:
        """Yield examples from small to large, each with the dimensions to take as aligned."""
        body, domain, spec = self.body, self._domain, self._target.spec
        matmuls = [c.result for c in body.commands if isinstance(c.op.lowering, Contraction)]
        even = self._first_call | dict.fromkeys(domain.scaled, 64)
        everything = range(len(body.values))
        ports = [*body.inputs, *body.outputs]
        options = (largest_tensor(body, x, even) for x in (matmuls, ports, everything))
        work = next((size for size in options if size is not None), None)
        if work is None:
            return
        targets = _CPU_ELEMENTS if spec.cpu else _GPU_ELEMENTS
        for elements in targets:
            found = (
                domain.grown(x, domain.scaled, work, elements) for x in (even, self._first_call)
            )
            if (sizes := next((x for x in found if x in domain), None)) is not None:
                yield sizes, frozenset()
                if elements == targets[-1] and (aligned := self._unaligned(work)):
                    yield sizes, aligned
        # A reduction of few long rows needs another kernel than one of many short rows.
        if anchors(body) and len(self._features) > 1 and 1 < len(domain.scaled) <= _MAX_SKEWED:
            small = domain.grown(even, domain.scaled, work, 0)
            for name in sorted(domain.scaled.intersection(x.name for x in variables_in(work))):
                if (sizes := domain.grown(small, [name], work, targets[-2:][0] * 2)) in domain:
                    yield sizes, frozenset()

    def _refine_gemm(self) -> None:
        """Follow a GEMM's wave quantization, by which the best tile changes within an octave.

        Each interval of sizes takes a version that the cost model finds good at its upper end.
        """
        body, domain = self.body, self._domain
        results = [c.result for c in body.commands if isinstance(c.op.lowering, Contraction)]
        is_unaligned = not any(version.key[0] for version in self._versions)
        if self._target.spec.cpu or len(self._features) != 1 or not (results and is_unaligned):
            return
        even = self._first_call | dict.fromkeys(domain.scaled, 64)
        if (work := largest_tensor(body, results, even)) is None or self._options.candidate:
            return
        intervals = []
        for exponent in _GEMM_EXPONENTS:
            exponents = exponent, exponent + _GEMM_STEP / 2
            middle, end = (domain.grown(even, domain.scaled, work, 2**x) for x in exponents)
            if middle in domain and end in domain:
                static = Selection(specialize(body, end), self._target, self._options)
                intervals.append((middle, end, static.offered))
        for margin, (middle, end, offered) in itertools.product(_GEMM_MARGINS, intervals):
            is_served = self._first_of(_within(margin, offered), middle)
            if not is_served and len(self._versions) < _MAX_GEMM_VERSIONS:
                self._add(end)
        found = ((self._first_of(offered, middle), middle) for middle, _, offered in intervals)
        chosen = [(version, middle) for version, middle in found if version]
        for version, _ in chosen:
            version.examples.clear()
        for version, run in itertools.groupby(chosen, lambda pair: pair[0]):
            sizes = [x for _, x in run]
            version.examples += sizes if len(sizes) < 3 else [sizes[0], sizes[-1]]

    def _first_of(self, offered: list[Candidate], sizes: Sizes) -> _Version | None:
        own = {_tiling(x.selection.ranked[0]): x for x in self._versions}
        matching = (own[key] for key in map(_tiling, offered) if key in own)
        return next((version for version in matching if version.covers(sizes)), None)

    def _unaligned(self, work: int) -> frozenset[str]:
        """Return the dimensions that keep the largest tensors from being accessed as vec4s."""
        largest = [spec.shape for spec in self.body.values if spec.shape and spec.size == work]
        axes = [shape[-1] for shape in largest] if anchors(self.body) else [work]
        found = variables_in([size for size in axes if size % 4])
        return frozenset(x.name for x in found if x.step == 1 and not self._target.spec.cpu)

    def _add(
        self, sizes: Sizes, *, aligned: frozenset[str] = frozenset(), only_offer: bool = False
    ) -> bool:
        """Give these sizes a new or an existing version. Return whether any is offered."""
        variables = [_at_example(x, sizes[x.name], x.name in aligned) for x in self.body.variables]
        if not all(x.admits(x.example) for x in variables):
            return False
        with PlanGuards().active() as guards:
            for x in variables:
                if x.name in aligned:
                    size = size_of(poly.dimension(x._replace(step=1)))
                    guards.add(Guard(terms_of(size % _ALIGNMENT), "=="))
            try:
                selection = Selection(
                    with_variables(self.body, variables), self._target, self._options, guards
                )
            except (NeedsValue, CompileError):
                if only_offer:
                    raise
                return False
        if only_offer or not selection.offered:
            return bool(selection.offered)
        key = aligned, _outline(selection)
        version = next((x for x in self._versions if x.key == key and x.covers(sizes)), None)
        if version is None:
            version = _Version(selection, key)
            self._versions.insert(0 if aligned else len(self._versions), version)
        version.examples.append(sizes)
        return True

    def _complete(self) -> LoweredCandidate | CompileError:
        """Add versions where the examples leave gaps, and return all that work."""
        first, domain = self._first_call, self._domain
        near = [x for version in self._versions if version.covers(first) for x in version.examples]
        gaps = [distance(self._measured(first), self._measured(x)) for x in near]
        if min(gaps, default=math.inf) > _MAX_DISTANCE * max(len(self._features), 1) and not (
            gaps and self._is_between(first, near)
        ):
            self._add(first)
        least = first | {x.name: domain.least(x, first[x.name]) for x in domain.variables}
        if least in domain and not any(version.covers(least) for version in self._versions):
            self._add(least)
        if not any(version.covers(first) for version in self._versions):
            return self._failure()
        working = [(x, x.selection.best()) for x in self._versions]
        lowered = {x: best for x, best in working if isinstance(best, LoweredCandidate)}
        return VersionedCandidate.of(list(lowered.values()))

    def switch(self) -> Switch:
        """Return the choice among the versions, once they have been bound to their buffers."""
        versions = (
            Version(_guards_of(best), tuple(map(self._measured, version.examples)))
            for version in self._versions
            if isinstance(best := version.selection.best(), LoweredCandidate)
        )
        return Switch(self._features, tuple(versions))

    def _measured(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes, {}) for size in self._features)

    def _is_between(self, sizes: Sizes, examples: list[Sizes]) -> bool:
        """Return whether the sizes differ from the examples only in scale, which the ends cover."""
        return len(self._features) <= 1 or max(self._measured(sizes)) <= min(
            max(self._measured(x)) for x in examples
        )

    def _failure(self) -> CompileError:
        """Return the error that static sizes would give too, or else ask for those."""
        static = Selection(specialize(self.body, self._first_call), self._target, self._options)
        if isinstance(error := static.best(), CompileError):
            return error
        needed = {name for x in self._versions for name in x.selection.needed_values}
        if self.refused and not needed:
            return next(iter(self.refused.values()))
        raise NeedsValue(needed or self._first_call)


def _at_example(variable: Variable, size: int, is_aligned: bool) -> Variable:
    if not is_aligned:
        return variable._replace(example=size)
    return variable._replace(
        example=max(size // _ALIGNMENT - 1 | 1, 1) * _ALIGNMENT, step=_ALIGNMENT
    )


def _outline(selection: Selection) -> object:
    """Return a key that is equal where the best candidates would be the same kernels."""
    best = selection.ranked[0]
    parts = [(x.threads, x.workgroups) for x in best.steps if isinstance(x, Part)]
    return best.name, repr((parts, best.scratch))


def _guards_of(candidate: LoweredCandidate) -> tuple[Guard, ...]:
    assert candidate.guards is not None
    return tuple(candidate.guards.strongest())


def _tiling(candidate: Candidate) -> object:
    """Return a key for a GEMM's tile and its number of splits."""
    return candidate.name, tuple(hint(spec.shape[0]) for spec in candidate.scratch if spec.shape)


def _within(margin: float, offered: list[Candidate]) -> list[Candidate]:
    """Return the candidates that are about as fast as the first, or without estimates, two."""
    if (least := offered[0].estimate) is None:
        return offered[:2]
    return [x for x in offered if x.estimate is not None and x.estimate <= least * margin]
