"""Multi-versioning: a dynamic task gets kernels for several ranges of sizes, in one compilation.

    matmul(float16[rows, 768], w)    ->    small tiles with split-K, near 43 rows
                                           128 by 64 tiles, near 341 rows
                                           128 by 256 tiles, near 10,923 rows

A run takes the version whose example is nearest, among those whose guards hold. If that has a cost
model, it takes the one that the model predicts to be fastest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from polytape._base.errors import CompileError, ShapeError
from polytape._base.op import Contraction, Template
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import Guard, NeedsValue, PlanGuards
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import evaluate, is_size, size_of, terms_of, variables_in
from polytape._compiler.launch.lower import LoweredCandidate, VersionedCandidate
from polytape._compiler.launch.switch import Switch, Version, logarithms
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.examples import Domain, largest_tensor, with_variables
from polytape._compiler.tuning.samples import Sample, kind_of, samples_of
from polytape._compiler.tuning.select import Selection
from polytape._device_spec import DeviceSpec
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph
from polytape._templates.candidate import Part
from polytape._templates.fused import anchors

# The sizes of a task's result, or of a reduction's operand, that get versions.
_GPU_ELEMENTS, _CPU_ELEMENTS = (2**15, 2**18, 2**20.5, 2**23), (2**10, 2**20)
_MAX_DISTANCE = math.log(8)  # A first call further than this from all examples gets a version.
_MAX_SKEWED = 3  # So many dimensions get an example in which only they are large.
_ALIGNMENT = 8
_HOST_CYCLES = 12_000  # Of a GPU, for one launch.
# With a cost model, versions are added until all samples are within this ratio of a static plan.
_MAX_RATIO, _MAX_REFINEMENTS = 1.08, 6
_MIN_SHARE = 0.06  # Without one, a kernel gets a version if it is the best for so many samples.


@dataclass(eq=False)
class _Version:
    selection: Selection
    key: tuple[frozenset[str], object]  # The aligned dimensions, and the outline.
    examples: list[Sizes] = field(default_factory=list)
    _times: dict[LoweredCandidate, float | None] = field(default_factory=dict)

    @property
    def lowered(self) -> LoweredCandidate | None:
        best = self.selection.best()
        return best if isinstance(best, LoweredCandidate) else None

    @property
    def kind(self) -> str | None:
        return None if self.lowered is None else kind_of(self.lowered)

    @property
    def family(self) -> str | None:
        return None if self.time is None else self.kind

    @property
    def time(self) -> float | None:
        """An aligned version has none, since its expressions are meaningless at other sizes."""
        if (best := self.lowered) is None or best.cost_model is None or self.key[0]:
            return None
        if best not in self._times:
            self._times[best] = None
            # A prediction needs no guards. If its expression is too large, examples decide alone.
            with suppress(ShapeError), PlanGuards().active():
                self._times[best] = best.cost_model.time()
        return self._times[best]

    def covers(self, sizes: Mapping[str, int]) -> bool:
        best, known = self.lowered, dict[object, int]()
        return best is not None and all(guard.holds(sizes, known) for guard in _guards_of(best))

    def slowdown(self, sample: Sample) -> float:
        """Return its predicted time over that of the sample's best candidate."""
        if self.family != sample.kind or not self.covers(sample.sizes):
            return math.inf
        return evaluate(self.time, sample.sizes, {}) / sample.time


class DynamicSelection(Selection):
    """The versions of a body that has dynamic sizes. One of them always covers `target.sizes`.

    Raises:
        NeedsValue: Only static sizes would give the body a kernel.
    """

    def __init__(self, body: Graph, target: Target, options: Options) -> None:
        self.body, self._options = body, options
        self._target = replace(target, spec=_without_merging(target.spec))
        self.refused = {}
        self._versions: list[_Version] = []
        self._names: list[str] = []
        self._best: LoweredCandidate | CompileError | None = None
        self._domain = Domain(body, target.conditions)
        self._first_call = {x.name: target.sizes[x.name] for x in body.variables}
        self._features = _features(body)
        self._even = self._first_call | dict.fromkeys(self._domain.scaled, 64)
        matmuls = [c.result for c in body.commands if isinstance(c.op.lowering, Contraction)]
        measures = matmuls, [*body.inputs, *body.outputs], range(len(body.values))
        found = (largest_tensor(body, values, self._even) for values in measures)
        self._work = next((size for size in found if size is not None), None)
        if self._add(self._first_call, only_offer=True):
            for sizes, aligned in self._examples():
                self._add(sizes, aligned=aligned)
            self._names = [name for x in self._versions for name in x.selection.names]
            self._refine()

    @property
    def names(self) -> list[str]:
        """Those that can be asked for. That skips `_refine`, so its own are left out."""
        names = self._names
        if self._options.candidate or not names:
            names = [name for x in self._versions for name in x.selection.names]
        return list(dict.fromkeys(names))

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
        work, even = self._work, self._even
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

    def _refine(self) -> None:
        """Bring the choice close to that of a static plan, at many sample sizes."""
        versions, work, is_skewed = self._versions, self._work, len(self._features) > 1
        if work is None or self._target.spec.cpu or self._options.candidate:
            return
        is_aligned = any(version.key[0] for version in versions)
        if is_aligned or not (any(x.family for x in versions) or (is_skewed and versions[1:])):
            return
        arguments = self.body, self._domain, work, self._target, self._options
        samples = list(samples_of(*arguments, is_skewed=is_skewed))
        self._add_faster([x for x in samples if x.time is not None])
        for kind in sorted({x.kind for x in samples} - {x.kind for x in versions}):
            own = [x.sizes for x in samples if x.kind == kind]
            if len(own) >= _MIN_SHARE * len(samples):
                self._add(own[len(own) // 2])
        self._add_examples(samples)

    def _add_faster(self, samples: list[Sample]) -> None:
        """Add versions where a cost model finds the others slow, for the worst sizes first.

        By wave quantization and padding, the best tile changes several times within an octave.
        """
        ratios = [min(version.slowdown(x) for version in self._versions) for x in samples]
        limit = len(self._versions) + _MAX_REFINEMENTS
        while samples and max(ratios) > _MAX_RATIO and len(self._versions) < limit:
            worst, count = ratios.index(max(ratios)), len(self._versions)
            self._add(samples[worst].sizes)
            ratios[worst] = 1.0
            for version in self._versions[count:]:
                ratios = list(map(min, ratios, map(version.slowdown, samples)))

    def _add_examples(self, samples: list[Sample]) -> None:
        """Keep each sample whose nearest example is of another kind: Hart's condensed 1-NN."""
        for sample in samples * 2:
            nearest = sorted(self._versions, key=lambda x: self._gap(sample.sizes, x.examples))
            suited = (x for x in nearest if x.kind == sample.kind and x.covers(sample.sizes))
            if nearest[0].kind != sample.kind and (version := next(suited, None)):
                version.examples.append(sample.sizes)

    def _gap(self, sizes: Sizes, examples: list[Sizes]) -> float:
        """Return the distance to the nearest example."""
        point, *others = (logarithms(self._measured(x)) for x in (sizes, *examples))
        return min((math.dist(point, x) for x in others), default=math.inf)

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
        if aligned and {x.name: x.example for x in variables} not in self._domain:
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
        if self._gap(first, near) > _MAX_DISTANCE * max(len(self._features), 1) ** 0.5 and not (
            near and self._is_between(first, near)
        ):
            self._add(first)
        least = first | {x.name: domain.least(x, first[x.name]) for x in domain.variables}
        if least in domain and not any(version.covers(least) for version in self._versions):
            self._add(least)
        if not any(version.covers(first) for version in self._versions):
            return self._failure()
        return VersionedCandidate.of([best for x in self._versions if (best := x.lowered)])

    def switch(self) -> Switch:
        """Return the choice among the versions, once they have been bound to their buffers."""
        versions = (
            Version(
                _guards_of(best),
                tuple(map(self._measured, version.examples)),
                version.family,
                version.time,
            )
            for version in self._versions
            if (best := version.lowered)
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


def _features(body: Graph) -> tuple[int, ...]:
    """Return the dynamic sizes that the choice of a kernel may depend on."""

    def distinct(sizes: Iterable[int]) -> tuple[int, ...]:
        dynamic = [terms_of(size) for size in sizes if is_size(size)]
        reduced = (poly.divide(p, poly.constant(math.gcd(*(c for _, c in p))))[0] for p in dynamic)
        return tuple(map(size_of, dict.fromkeys(reduced)))

    sizes = [spec.size for spec in body.values]
    for command in anchors(body):
        if isinstance(command.op.lowering, Template):
            sizes += (size for value in command.operands for size in body.values[value].shape)
    if len(distinct(sizes)) > 1:  # Proportions matter, and the axes tell them apart best.
        sizes += (size for spec in body.values for size in spec.shape)
    return distinct(sizes)


def _without_merging(spec: DeviceSpec) -> DeviceSpec:
    """Dynamic launches never share a persistent kernel, so the host pays in full for each."""
    if not spec.chain:
        return spec
    gemm = replace(spec.costs.gemm, launch_cycles=max(spec.costs.gemm.launch_cycles, _HOST_CYCLES))
    return replace(spec, costs=replace(spec.costs, gemm=gemm))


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
