"""Builds a tape that calls every op, and whose result holds a digest of each expected output.

To store one for a new format version: `python -m tests.tape.every_op tests/tape/data/NAME.tape`.
"""

import math
import sys

import numpy as np

import polytape as pt
from polytape._base.dtypes import kind


def data_for(spec):
    """Return data that is the same in every NumPy version. Integers and vectors are sorted."""
    positions = np.arange(spec.size).reshape(spec.shape)
    if kind(spec.dtype) in "fc":
        fractions = 0.1 + 0.8 * (positions * 0.6180339887 % 1)
        return np.asarray(np.sort(fractions) if positions.ndim == 1 else fractions, spec.dtype)
    return np.asarray(positions * 3 // max(spec.size, 1), spec.dtype)


def digest(tensor):
    """Return an order-dependent sum of the elements, and the magnitude of its terms."""
    values = np.nan_to_num(tensor.numpy().ravel().astype(complex), nan=7, posinf=8, neginf=9)
    terms = (values.real + 2 * values.imag) * (1 + np.arange(values.size) % 5)
    return float(terms.sum()), float(abs(terms).sum())


def _oddness(sample):
    sizes = [x.size for x in sample.operands] or [math.prod(sample.attrs.get("shape", [0]))]
    return abs(math.log((1 + max(sizes)) / 100))


def _calls(op):
    """Select a medium-sized sample for each form that the op's attributes take."""
    dtypes = [pt.float32, pt.int32, pt.uint32, pt.uint8, pt.bool, pt.complex64, pt.float16]
    offers = (list(op.samples(np.random.default_rng(0), x)) for x in dtypes if x.kind in op.kinds)
    samples, chosen = next(filter(None, offers)), {}
    for sample in sorted(samples, key=_oddness, reverse=True):
        if all(x.size for x in sample.operands):
            choices = [(n, x) for n, x in sample.attrs.items() if isinstance(x, bool | str | None)]
            chosen[len(sample.operands), *sample.attrs, *choices] = sample
    return [(op, sample) for sample in chosen.values()]


def make():
    calls = [call for op in pt.op.registered() if op.samples for call in _calls(op)]
    specs = [[pt.op.Spec(x.shape, x.dtype) for x in sample.operands] for _, sample in calls]
    distinct = list(dict.fromkeys(spec for own in specs for spec in own))

    def results(inputs):
        for (op, sample), own in zip(calls, specs, strict=True):
            found = op.apply(*(inputs[distinct.index(spec)] for spec in own), **sample.attrs)
            yield from ((op.name, x) for x in (found if isinstance(found, tuple) else [found]))

    arrays = list(map(data_for, distinct))
    digests = [digest(x) for _, x in results(list(map(pt.asarray, arrays)))]
    assert all(map(math.isfinite, np.ravel(digests)))
    labelled = pt.jit(lambda xs: [(*a, *b) for a, b in zip(results(xs), digests, strict=True)])
    return labelled.tape(arrays)


if __name__ == "__main__":
    with pt.Engine("reference"):
        make().save(sys.argv[1], origins=False)
