"""Generates an op's samples, and applies the op or its reference to one."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample, Spec
from polytape.plugin import Region
from polytape_conformance._compare import widened

# The first dtype of an op's first kind is its main one.
DTYPES = {
    "f": ("float32", "float64", "float16", "bfloat16"),
    "i": ("int32", "int64", "int16", "int8"),
    "u": ("uint32", "uint64", "uint16", "uint8"),
    "c": ("complex64", "complex128"),
    "b": ("bool",),
}


def dtypes_of(op: Op) -> list[str]:
    """Return names, not dtypes, because bfloat16 is slow to import and is often not needed."""
    return [name for kind in DTYPES if kind in op.kinds for name in DTYPES[kind]]


def samples_of(op: Op, dtype: str) -> list[Sample]:
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    with np.errstate(all="ignore"):
        return list(op.samples(rng, getattr(pt, dtype))) if op.samples else []


def specs_of(op: Op, sample: Sample) -> list[Spec]:
    return op.infer([Spec(x.shape, x.dtype) for x in sample.operands], sample.attrs)


def apply_op(op: Op, sample: Sample, operands: Sequence[Any]) -> list[pt.Tensor]:
    found = op.apply(*operands, **_attrs_for(sample, operands))
    return [found] if isinstance(found, pt.Tensor) else list(found)


def reference_of(op: Op, sample: Sample, operands: Sequence[np.ndarray]) -> list[Any]:
    with np.errstate(all="ignore"):
        found = op.reference(*operands, **_attrs_for(sample, operands))
    return [found] if len(specs_of(op, sample)) == 1 else list(found)


def _attrs_for(sample: Sample, operands: Sequence[Any]) -> dict[str, Any]:
    is_wide = any(x.dtype != own.dtype for x, own in zip(operands, sample.operands, strict=True))
    return {name: _widened_region(x) if is_wide else x for name, x in sample.attrs.items()}


def _widened_region(attribute: Any) -> Any:
    """The body of a loop is typed, so it must be widened along with the operands."""
    if not isinstance(attribute, Region):
        return attribute
    specs = (Spec(x.shape, widened(np.empty(0, x.dtype)).dtype) for x in attribute.graph.values)
    return Region(replace(attribute.graph, values=tuple(specs)))
