"""Cases generated from the op records: every op and dtype, in every execution mode.

An op's main dtype is the first one for which it has samples, which is float32 if it takes floats.
All of a case's samples go on one tape, so that their kernels are compiled in one batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample
from polytape_conformance._cases.dynamic import (
    check_dynamic,
    check_dynamic_candidates,
    check_dynamic_gradient,
    chosen,
)
from polytape_conformance._cases.gradients import check_gradients
from polytape_conformance._cases.samples import (
    apply_op,
    dtypes_of,
    reference_of,
    samples_of,
    specs_of,
)
from polytape_conformance._compare import compare, expect, is_inexact, widened
from polytape_conformance._harness import (
    SMALL_GPU,
    TINY_GPU,
    Case,
    DeviceUnderTest,
    kernel_dtypes,
    poison_pool,
)

MODES = ("eager", "fused", "replayed", "limited", "candidates", "gradient", "dynamic")
_REQUIRED = {"bool", "int32", "uint32", "float32"}
# One dtype for each representation of an element in memory and in registers.
_LAYOUTS = ("float32", "float64", "float16", "int8", "complex64", "bool")
Arrays = Sequence[Sequence[Any]]


def op_cases(wanted: Callable[[str], bool]) -> Iterator[Case]:
    """Yield the cases whose ids are wanted, generating samples only for those.

    An `op/NAME/samples` or `op/NAME/DTYPE/samples` case always fails. It reports an op that has
    no samples, or that rejects its own.
    """
    for op in pt.op.registered():
        id = f"op/{op.name}/samples"
        if op.samples is None and not op.effects and wanted(id):
            yield _failing(id, "the op has no samples, so nothing checks it")
        for dtype in dtypes_of(op):
            ids = {mode: f"op/{op.name}/{dtype}/{mode}" for mode in ("samples", *MODES)}
            if any(map(wanted, ids.values())):
                yield from _cases_of(op, dtype, ids, wanted)


def _cases_of(op: Op, dtype: str, ids: dict[str, str], wanted: Callable[[str], bool]) -> list[Case]:
    try:
        samples = samples_of(op, dtype)
        if not samples:
            return []
        earlier = dtypes_of(op)[: dtypes_of(op).index(dtype)]
        runner = OpRunner(op, samples, main=not any(samples_of(op, other) for other in earlier))
        modes, optional = (
            [mode for mode in runner.modes(dtype) if wanted(ids[mode])],
            runner.optional,
        )
    except Exception as error:  # A plugin's samples and shape inference may raise anything.
        remedy = "check the op's `kinds`, and that its `samples` supply its attributes"
        return [_failing(ids["samples"], f"{type(error).__name__}: {error}; {remedy}")]
    return [Case(ids[mode], functools.partial(runner.run, mode), optional) for mode in modes]


def _failing(id: str, message: str) -> Case:
    return Case(id, lambda _: expect(False, message))


@dataclass(frozen=True)
class OpRunner:
    """Runs an op's samples of one dtype. There is a method for each of `MODES`."""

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
        # The VJP of `stop_gradient` is meant to differ from its finite differences.
        if dtype in ("float32", "complex64") and checkable and self.op.name != "stop_gradient":
            yield "gradient"
        if self.main or (self.op.has_kernels and dtype == "float16"):
            yield "dynamic"

    @property
    def optional(self) -> frozenset[str]:
        names = {name for sample in self.samples for name in self._dtypes(sample)}
        return frozenset(names | ({"float64"} if "complex128" in names else set())) - _REQUIRED

    def run(self, mode: str, dut: DeviceUnderTest) -> None:
        """Run the samples whose dtypes the device supports.

        If there are none, run them all, so that the device's UnsupportedError skips the case.
        """
        supported_dtypes = kernel_dtypes(dut.engine())
        usable = [sample for sample in self.samples if self._dtypes(sample) <= supported_dtypes]
        supported = replace(self, samples=usable)
        has_samples = supported._smooth() if mode == "gradient" else usable
        getattr(supported if has_samples else self, mode)(dut)

    def eager(self, dut: DeviceUnderTest) -> None:
        """Run each sample eagerly, and check that its operands are unchanged.

        Each sample compiles separately, so dtypes other than the main one run only the first
        sample and the special values.
        """
        selected = [
            sample
            for i, sample in enumerate(self.samples)
            if self.main or i == 0 or sample.name == "special"
        ]
        with self._engine(dut, guarded=True).activate():
            for sample in selected:
                operands = [pt.asarray(x) for x in sample.operands]
                replace(self, samples=[sample])._check([apply_op(self.op, sample, operands)])
                for i, (tensor, x) in enumerate(zip(operands, sample.operands, strict=True)):
                    same = tensor.numpy().tobytes() == x.tobytes()
                    expect(same, f"{sample.name}: the op changed its operand {i}")

    def fused(self, dut: DeviceUnderTest) -> None:
        """Fuse the op with a flip and a `where` before it, and another `where` after it."""

        def function(flag: pt.Tensor, operands: Arrays) -> Arrays:
            inner = [[pt.where(flag, pt.flip(x), False) for x in row] for row in operands]
            return [[pt.where(flag, y, False) for y in row] for row in self._apply_to_all(inner)]

        reverse = [[np.flip(x) for x in sample.operands] for sample in self.samples]
        with self._engine(dut, guarded=True).activate():
            self._check(pt.jit(function)(np.True_, reverse))

    def replayed(self, dut: DeviceUnderTest) -> None:
        """Load a serialized tape, and check that earlier and later runs do not affect a result."""
        engine = self._engine(dut)
        program = engine.compile(self._tape(engine).to_bytes())
        others = [np.roll(x, 1) for x in self._inputs]
        for _ in range(3):
            program(*others)
        poison_pool(
            engine, [spec.nbytes for sample in self.samples for spec in specs_of(self.op, sample)]
        )
        results = program(*self._inputs)
        program(*others)
        self._check(results)

    def limited(self, dut: DeviceUnderTest) -> None:
        """Compile for a device with small workgroups, a small grid and selected bindings."""
        engine = self._engine(dut, guarded=True, **TINY_GPU)
        self._check(engine.run(self._tape(engine), *self._inputs))

    def candidates(self, dut: DeviceUnderTest) -> None:
        """Run every kernel that the autotuner could choose, using GPU schedules even on a CPU."""
        engine = self._engine(dut, guarded=True, **SMALL_GPU)
        tape = self._tape(engine)
        for name in engine.compile(tape).candidates or (None,):
            self._check(engine.compile(tape, candidate=name)(*self._inputs), f" by {name}")

    def gradient(self, dut: DeviceUnderTest) -> None:
        """Check the VJP against finite differences, and the device against the reference."""
        expect(self._smooth(), "the op has a gradient, but no sample with smooth=True")
        engines = dut.engine("reference"), self._engine(dut, guarded=True)
        wide = [s for s in self.samples if s.name == "wide" and s.operands[0].dtype == pt.float32]
        check_gradients(self.op, self._smooth(), wide if self.op.is_elementwise else [], *engines)

    def dynamic(self, dut: DeviceUnderTest) -> None:
        """Compile with dimensions, and run at other sizes: 0, 1, and accidentally equal ones."""

        def check(sample: Sample, results: Sequence[pt.Tensor], how: str) -> None:
            replace(self, samples=[sample])._check([results], how)

        for i, sample in enumerate(chosen(self.samples)):
            # Every other sample gets GPU schedules, even on a CPU.
            with self._engine(dut, guarded=True, **({} if i % 2 else SMALL_GPU)).activate():
                check_dynamic(self.op, sample, check)
        if self.op.has_kernels:
            with self._engine(dut, guarded=True, **SMALL_GPU).activate():
                check_dynamic_candidates(self.op, chosen(self.samples), check)
        if self.main and self.op.differentiable and self._smooth():
            with self._engine(dut, guarded=True).activate():
                check_dynamic_gradient(self.op, chosen(self._smooth())[0], dut.engine("reference"))

    def _smooth(self) -> list[Sample]:
        return [
            sample
            for sample in self.samples
            if sample.smooth and any(is_inexact(spec.dtype) for spec in specs_of(self.op, sample))
        ]

    def _engine(self, dut: DeviceUnderTest, **options: Any) -> pt.Engine:
        """Return a strict engine, unless the op has no lowering and so must run on the host."""
        return dut.engine(strict=self.op.lowering is not None, **options)

    @property
    def _inputs(self) -> list[np.ndarray]:
        return [x for sample in self.samples for x in sample.operands]

    def _dtypes(self, sample: Sample) -> set[str]:
        return {x.dtype.name for x in sample.operands} | {
            x.dtype.name for x in specs_of(self.op, sample)
        }

    def _apply_to_all(self, operands: Arrays) -> Arrays:
        return [apply_op(self.op, *pair) for pair in zip(self.samples, operands, strict=True)]

    def _tape(self, engine: pt.Engine) -> pt.Tape:
        with engine.activate():
            return pt.jit(self._apply_to_all).tape([sample.operands for sample in self.samples])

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
