"""Cases made from the op records: each op and dtype, run in each way that a device can run it.

All of a case's samples go on one tape, so that their kernels are built in one batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample
from polytape_conformance._cases.gradients import check_gradients
from polytape_conformance._cases.samples import (
    applied,
    dtypes_of,
    reference_of,
    samples_of,
    specs_of,
)
from polytape_conformance._compare import compare, expect, is_inexact, widened
from polytape_conformance._harness import AS_GPU, TIGHT, Case, Subject, soil

MODES = ("eager", "fused", "replayed", "limited", "candidates", "gradient")
_REQUIRED = {"bool", "int32", "uint32", "float32"}
# One of each way in which memory and registers hold an element.
_LAYOUTS = ("float32", "float64", "float16", "int8", "complex64", "bool")
Arrays = Sequence[Sequence[Any]]


def op_cases(wanted: Callable[[str], bool]) -> Iterator[Case]:
    """The cases whose ids are wanted. Samples are made only for those."""
    for op in pt.op.registered():
        if op.samples is None and not op.effects and wanted(id := f"op/{op.name}/samples"):
            yield _failing(id, "the op has no samples, so nothing checks it")
        for dtype in dtypes_of(op):
            ids = {mode: f"op/{op.name}/{dtype}/{mode}" for mode in ("samples", *MODES)}
            if any(map(wanted, ids.values())):
                yield from _cases_of(op, dtype, ids, wanted)


def _cases_of(op: Op, dtype: str, ids: dict[str, str], wanted: Callable[[str], bool]) -> list[Case]:
    try:
        if not (samples := samples_of(op, dtype)):
            return []
        earlier = dtypes_of(op)[: dtypes_of(op).index(dtype)]
        trial = Trial(op, samples, main=not any(samples_of(op, other) for other in earlier))
        modes, optional = [mode for mode in trial.modes(dtype) if wanted(ids[mode])], trial.optional
    except Exception as error:  # The samples and the rule are a plugin's code.
        remedy = "see the op's `kinds` and `samples`, which must give it its attributes"
        return [_failing(ids["samples"], f"{type(error).__name__}: {error}; {remedy}")]
    return [Case(ids[mode], functools.partial(trial.run, mode), optional) for mode in modes]


def _failing(id: str, message: str) -> Case:
    return Case(id, lambda _: expect(False, message))


@dataclass(frozen=True)
class Trial:
    """An op's samples of one dtype. Each of `MODES` is a method."""

    op: Op
    samples: list[Sample]
    main: bool = True

    def modes(self, dtype: str) -> Iterator[str]:
        yield from ("eager", "fused", "replayed")
        if self.main:
            yield "limited"
        if self.main or (self.op.has_kernels and dtype in _LAYOUTS):
            yield "candidates"
        checkable = self.op.gradient_rule or (self.op.differentiable and self._smooth())
        if dtype in ("float32", "complex64") and checkable:
            yield "gradient"

    @property
    def optional(self) -> frozenset[str]:
        names = {name for sample in self.samples for name in self._dtypes(sample)}
        return frozenset(names | ({"float64"} if "complex128" in names else set())) - _REQUIRED

    def run(self, mode: str, subject: Subject) -> None:
        """Samples that need a dtype which the device lacks are left out, unless all do."""
        known = subject.engine().limits.dtypes
        usable = [sample for sample in self.samples if self._dtypes(sample) <= known]
        enough = replace(self, samples=usable)._smooth() if mode == "gradient" else usable
        getattr(replace(self, samples=usable) if enough else self, mode)(subject)

    def eager(self, subject: Subject) -> None:
        """One op at a time. Each is a build of its own, so other dtypes than the main take two."""
        few = [s for i, s in enumerate(self.samples) if self.main or not i or s.name == "special"]
        with self._engine(subject, guarded=True).activate():
            for sample in few:
                operands = [pt.asarray(x) for x in sample.operands]
                replace(self, samples=[sample])._check([applied(self.op, sample, operands)])
                for i, (tensor, x) in enumerate(zip(operands, sample.operands, strict=True)):
                    same = tensor.numpy().tobytes() == x.tobytes()
                    expect(same, f"{sample.name}: the op changed its operand {i}")

    def fused(self, subject: Subject) -> None:
        """With a reversing view and a selection on the way in, and a selection on the way out."""

        def function(flag: pt.Tensor, operands: Arrays) -> Arrays:
            inner = [[pt.where(flag, pt.flip(x), False) for x in row] for row in operands]
            return [[pt.where(flag, y, False) for y in row] for row in self._all(inner)]

        reverse = [[np.flip(x) for x in sample.operands] for sample in self.samples]
        with self._engine(subject, guarded=True).activate():
            self._check(pt.jit(function)(np.True_, reverse))

    def replayed(self, subject: Subject) -> None:
        """From a tape's bytes, several times: a run must show no trace of those around it."""
        engine = self._engine(subject)
        program = engine.compile(self._tape(engine).to_bytes())
        others = [np.roll(x, 1) for x in self._inputs]
        for _ in range(3):
            program(*others)
        soil(engine, [spec.nbytes for sample in self.samples for spec in specs_of(self.op, sample)])
        results = program(*self._inputs)
        program(*others)
        self._check(results)

    def limited(self, subject: Subject) -> None:
        """On a device with small workgroups, a short grid and few bindings."""
        engine = self._engine(subject, guarded=True, **TIGHT)
        self._check(engine.run(self._tape(engine), *self._inputs))

    def candidates(self, subject: Subject) -> None:
        """Every kernel that the tuner could choose, with a GPU's schedules on any device."""
        engine = self._engine(subject, guarded=True, **AS_GPU)
        tape = self._tape(engine)
        for name in engine.compile(tape).candidates or (None,):
            self._check(engine.compile(tape, candidate=name)(*self._inputs), f" by {name}")

    def gradient(self, subject: Subject) -> None:
        """The rule against finite differences in float64, and the device against the rule."""
        expect(self._smooth(), "the op has a gradient rule, and no sample with smooth=True")
        engines = subject.engine("reference"), self._engine(subject, guarded=True)
        wide = [s for s in self.samples if s.name == "wide" and s.operands[0].dtype == pt.float32]
        check_gradients(self.op, self._smooth(), wide if self.op.is_elementwise else [], *engines)

    def _smooth(self) -> list[Sample]:
        return [
            sample
            for sample in self.samples
            if sample.smooth and any(is_inexact(spec.dtype) for spec in specs_of(self.op, sample))
        ]

    def _engine(self, subject: Subject, **options: Any) -> pt.Engine:
        """An op with no lowering is meant to run on the host."""
        return subject.engine(strict=self.op.lowering is not None, **options)

    @property
    def _inputs(self) -> list[np.ndarray]:
        return [x for sample in self.samples for x in sample.operands]

    def _dtypes(self, sample: Sample) -> set[str]:
        return {x.dtype.name for x in sample.operands} | {
            x.dtype.name for x in specs_of(self.op, sample)
        }

    def _all(self, operands: Arrays) -> Arrays:
        return [applied(self.op, *pair) for pair in zip(self.samples, operands, strict=True)]

    def _tape(self, engine: pt.Engine) -> pt.Tape:
        with engine.activate():
            return pt.jit(self._all).tape([sample.operands for sample in self.samples])

    def _check(self, results: Arrays, how: str = "") -> None:
        for sample, found in zip(self.samples, results, strict=True):
            references = reference_of(self.op, sample, list(map(widened, sample.operands)))
            for tensor, expected in zip(found, references, strict=True):
                what = f"the sample {sample.name}{how}"
                compare(
                    what,
                    tensor.numpy(),
                    expected,
                    sample.terms,
                    operands=sample.operands if self.op.is_elementwise else (),
                    scale=sample.scale,
                    exact=sample.exact,
                )
