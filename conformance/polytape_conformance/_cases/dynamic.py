"""The dynamic mode of the op cases: a `jit` function with dimensions runs a sample at other sizes.

Each axis has a dimension of its own, so the compiler has to find out which sizes must be equal. One
size after another becomes larger, 1, 0, and equal to another size of the sample.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample
from polytape_conformance._cases.samples import apply_op, reference_of, specs_of
from polytape_conformance._compare import compare, is_inexact, widened

# The attributes in which ops take dynamic sizes.
_SIZE_ATTRIBUTES = ("shape", "size", "length", "part", "count", "value")
_MAX_SAMPLES, _MAX_SIZES, _MAX_ELEMENTS = 3, 2, 1 << 17
_ZERO_RATIO = 1e-12  # A result this much smaller than another is the rounding error of a zero.

Check = Callable[[Sample, Sequence[pt.Tensor], str], None]


def chosen(samples: Sequence[Sample], count: int = _MAX_SAMPLES) -> list[Sample]:
    """Return a few samples from all parts of the list, preferably ones with sizes to change."""
    resizable = [sample for sample in samples if _sizes(sample)] or list(samples)
    return resizable[:: -(-len(resizable) // count)]


def check_dynamic(op: Op, sample: Sample, check: Check) -> None:
    """Run the sample and its variations on the current engine."""
    function, dynamic = _with_dimensions(op, sample)
    jitted = pt.jit(function, dynamic=dynamic)
    for other in (sample, *_variations(op, sample)):
        check(other, jitted(other.operands, _attribute_sizes(other)), "")


def check_dynamic_candidates(op: Op, samples: Sequence[Sample], check: Check) -> None:
    """Run each family of kernels with static features, which the fastest of them need.

    A family is the candidates that differ only in their tile sizes.
    """
    engine, seen = pt.current_engine(), set[str]()
    for sample in samples:
        only = _leading_sizes(sample)
        function, dynamic = _with_dimensions(op, sample, only)
        tape = pt.jit(function, dynamic=dynamic).tape(sample.operands, _attribute_sizes(sample))
        families = {re.sub(r"\d+", "", name): name for name in engine.compile(tape).candidates}
        others = [x for x in _variations(op, sample, only=only) if all(y.size for y in x.operands)]
        for family in sorted(families.keys() - seen):
            program = engine.compile(tape, candidate=families[family])
            for other in (sample, *others):
                try:
                    results = program(*other.operands, *_attribute_sizes(other))
                except pt.ShapeError:  # The tape has a guard or a fixed size.
                    continue
                check(other, results, f" by {families[family]}")
        seen |= families.keys()


def _leading_sizes(sample: Sample) -> set[int]:
    """Return the sizes that stand where a batch or a length would, or else all sizes."""
    first = sample.operands[0].shape if sample.operands else ()
    alike = (x.shape for x in sample.operands if (x.ndim, x.shape[-1:]) == (len(first), first[-1:]))
    leading = {size for shape in alike for size in shape} - {0, 1, *first[-1:]}
    return leading or set(_sizes(sample))


def check_dynamic_gradient(op: Op, sample: Sample, reference: pt.Engine) -> None:
    """Compare the gradients of a function with dimensions to the reference's at each exact size."""
    function, dynamic = _with_dimensions(op, sample)

    def gradients(operands: Sequence[Any], sizes: Sequence[Any]) -> Any:
        leaves = [pt.asarray(x, requires_grad=is_inexact(x.dtype)) for x in operands]
        results = [y for y in function(leaves, sizes) if is_inexact(y.dtype)]
        weighted = (y.reshape(y.size) * (pt.arange(y.size) % 5 - 1.5) for y in results)
        loss: Any = sum(y.real.sum() for y in weighted)
        return pt.grad(loss, [x for x in leaves if x.requires_grad])

    jitted = pt.jit(gradients, dynamic=dynamic)
    for other in (sample, *_variations(op, sample, grows=False)):
        with reference.activate():
            exact = gradients(list(map(widened, other.operands)), _attribute_sizes(other))
        size = max(spec.size for spec in specs_of(op, other))
        for found, expected in zip(
            jitted(other.operands, _attribute_sizes(other)), exact, strict=True
        ):
            terms = max(other.terms, 4) * max(size // max(expected.size, 1), 1)
            scale = max(2.5, float(np.abs(expected.numpy()).max(initial=0)))
            compare(
                f"a gradient of {other.name}", found.numpy(), expected.numpy(), terms, scale=scale
            )


def _with_dimensions(
    op: Op, sample: Sample, only: Container[int] | None = None
) -> tuple[Callable[..., list[pt.Tensor]], Any]:
    """Return a function of the operands and of arrays whose lengths are the attributes' sizes."""

    def function(operands: Sequence[Any], sizes: Sequence[Any]) -> list[pt.Tensor]:
        lengths = (x.shape[0] for x in sizes)
        return apply_op(op, _map_attributes(sample, lambda _: next(lengths)), operands)

    shapes = {f"operands.{i}": x.shape for i, x in enumerate(sample.operands)}
    shapes |= {f"sizes.{i}": x.shape[:1] for i, x in enumerate(_attribute_sizes(sample))}
    return function, {
        name: {
            axis: pt.Dim(f"{name}[{axis}]", optional=True)
            for axis, size in enumerate(shape)
            if only is None or size in only
        }
        for name, shape in shapes.items()
    }


def _map_attributes(sample: Sample, function: Callable[[int], int]) -> Sample:
    def mapped(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(mapped, x))
        return function(x) if type(x) is int and 0 <= x <= _MAX_ELEMENTS else x

    attrs = {k: mapped(x) if k in _SIZE_ATTRIBUTES else x for k, x in sample.attrs.items()}
    return replace(sample, attrs=attrs)


def _attribute_sizes(sample: Sample) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    _map_attributes(sample, lambda size: found.append(np.empty((size, 0), bool)) or size)  # type: ignore[func-returns-value]
    return found


def _sizes(sample: Sample) -> list[int]:
    """Return the sizes to change. NaNs in a sum are placed with care, so they must not move."""
    if sample.terms and any(is_inexact(x.dtype) and np.isnan(x).any() for x in sample.operands):
        return []
    shapes = (x.shape for x in (*sample.operands, *_attribute_sizes(sample)))
    return [size for size in dict.fromkeys(itertools.chain(*shapes)) if size > 1]


def _variations(
    op: Op, sample: Sample, *, grows: bool = True, only: Container[int] | None = None
) -> Iterator[Sample]:
    """Yield the sample with one of its sizes changed, wherever the op accepts that."""
    sizes = [size for size in _sizes(sample) if only is None or size in only]
    largest = max([*(x.size for x in sample.operands), *(x.size for x in specs_of(op, sample))])
    changed = 0
    for old in sorted(sizes, key=lambda size: (size != max(sizes), sizes.index(size))):
        larger = [old + 1, *([9 * old] if 9 * largest <= _MAX_ELEMENTS else [])] if grows else []
        targets = [*larger, old - 1, *(size for size in sizes[:2] if size < old), 1, 0]
        found = [x for new in dict.fromkeys(targets) if (x := _resized(op, sample, old, new))]
        yield from found
        changed += bool(found)
        if changed == _MAX_SIZES:
            return


def _resized(op: Op, sample: Sample, old: int, new: int) -> Sample | None:
    def resampled(x: np.ndarray) -> np.ndarray:
        for axis in (axis for axis, size in enumerate(x.shape) if size == old):
            positions = np.arange(new) * old // max(new, 1)  # This keeps sorted data sorted.
            x = x.take(positions, axis)
        return x

    growth = -(-new // old) or 1
    scale = (
        sample.scale if sample.scale is None else float(np.max(sample.scale, initial=0)) * growth
    )
    resized = replace(
        sample,
        name=f"{sample.name} with {new} for {old}",
        operands=tuple(map(resampled, sample.operands)),
        terms=sample.terms * growth**2,  # Repeated terms have the same rounding errors.
        scale=scale,
    )
    rules = (lambda n: new if n == old else n), (lambda n: n if n % old else n // old * new)
    for candidate in (_map_attributes(resized, rule) for rule in rules):
        try:
            specs_of(op, candidate)
        except pt.PolytapeError:
            continue
        largest = _largest_results(op, candidate) if sample.terms and scale is None else [1.0]
        if min(largest) <= _ZERO_RATIO * max(largest):
            # Its terms cancel, so the result says nothing about their magnitude.
            return replace(candidate, scale=max(_largest_results(op, sample)))
        return candidate
    return None


def _largest_results(op: Op, sample: Sample) -> list[float]:
    results = map(np.asarray, reference_of(op, sample, list(map(widened, sample.operands))))
    return [float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in results]
