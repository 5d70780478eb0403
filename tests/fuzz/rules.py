"""Fuzz target for shape inference, the only check between a tape's commands and their execution.

An input selects a conformance sample and mutates its attributes and operands. If the verifier
accepts the command, then its reference, its decomposition, its VJP and its kernels must accept it
too. The compiler may refuse only what `is_legitimate_refusal` names.
"""

import contextlib
import functools
import math
import re

import numpy as np

import polytape as pt
from polytape import op
from polytape._base.dtypes import NAMES, Spec, kind, named
from polytape._compiler.graph.decompose import decompose
from polytape._compiler.planner import Planner
from polytape._compiler.target import Options, Target
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import single
from polytape._tape.interpreter import interpret
from polytape._tape.verify import verify_graph
from polytape_cuda._dialect import DependentLaunchDialect
from polytape_opencl._dialect import OpenClDialect

MODULES = ("polytape._ops", "polytape.op")
FLAGS = ["-max_len=32", "-len_control=0"]
SMALL = 1 << 17  # Commands with larger tensors are valid, but too slow to run here.
DTYPES = [named(name) for name in NAMES]
SIZES = [0, 1, 2, 3, 4, 5, 8, 17, 64, 130, 300, 2**31, 2**40]
INTEGERS = [*SIZES, -1, -2, -9, 2**15, 2**30, 2**31 - 1, 2**32, 2**63 - 1, -(2**31), -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 3.0, 1e-320, 1e-40, 1e39, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", "int8", "int4", "fp8", "float16", "float32", "nearest", "linear", "corners", "*/ x("]
VALUES = [*INTEGERS, *FLOATS, *TEXTS, *DTYPES, None, True, False, (), (0,), (1, 1), ((1,),), (0.5,)]
KEYS = ["x", "x2", "bias", "starts", "result", "dtype", "axis", "shape", "causal", "self"]


def _target(dialect, **limits):
    return Target(DeviceSpec(**limits), dialect, lambda body: [])


TARGETS = [
    _target(DependentLaunchDialect, threads=1024, subgroup=32, dependent_launch=True, bindings=64),
    _target(OpenClDialect, cpu=True, cores=2, local_bytes=1 << 18),
]


@functools.cache
def ops():
    """Return the ops that have samples. Three stand for all with the default shape inference."""
    found = sorted((each for each in op.registered() if each.samples), key=lambda each: each.name)
    default = [each for each in found if each.rule.__name__ == "default_rule"]
    return [each for each in found if each not in default or each.name in ("add", "abs", "less")]


@functools.cache
def samples(record):
    """Return the operand specs and attributes of an op's samples, in dtypes of up to 32 bits."""
    dtypes = map(named, ("float32", "int32", "uint32", "uint8", "complex64", "bool", "float16"))
    return [
        ([Spec(x.shape, x.dtype) for x in sample.operands], dict(sample.attrs))
        for dtype in dtypes
        if kind(dtype) in record.kinds
        for sample in record.samples(np.random.default_rng(0), dtype)
    ]


def seeds():
    return [bytes([number, 0, 0]) for number in range(len(ops()))]


def command_of(data):
    """Decode bytes into an op, its operand specs, its attributes and a target."""
    rest = list(data[:32][::-1])

    def pick(choices):
        return choices[(rest.pop() if rest else 0) % len(choices)] if len(choices) else None

    record, target = pick(ops()), pick(TARGETS)
    specs, attrs = pick(samples(record))
    specs, attrs = list(specs), dict(attrs)
    while rest:
        pick(CHANGES)(specs, attrs, pick)
    return record, specs, attrs, target


def _altered(value, pick):
    """Return another value of the same type. In a tuple, change, drop or double one item."""
    if isinstance(value, tuple) and value:
        i = pick(range(len(value)))
        middle = pick([(_altered(value[i], pick),)] * 4 + [(), (value[i],) * 2, (pick(VALUES),)])
        return (*value[:i], *middle, *value[i + 1 :])
    if type(value) is int:
        near = [n for n in (value + 1, value - 1, -value) if -(2**63) <= n < 2**63]
        return pick([*near, *near, *INTEGERS])
    return pick({bool: [False, True], float: FLOATS, str: TEXTS}.get(type(value), DTYPES))


def _alter_attribute(specs, attrs, pick):
    name = pick(list(attrs))
    if name:
        attrs[name] = _altered(attrs[name], pick)


def _replace_attribute(specs, attrs, pick):
    attrs[pick([*attrs, *attrs, *KEYS])] = pick(VALUES)


def _drop_attribute(specs, attrs, pick):
    attrs.pop(pick(list(attrs)), None)


def _resize(specs, attrs, pick):
    """Replace one size everywhere, so that compatible shapes mostly stay compatible."""
    shapes = [name for name in ("shape", "sizes", "part") if isinstance(attrs.get(name), tuple)]
    sizes = [n for shape in [x.shape for x in specs] + [attrs[x] for x in shapes] for n in shape]
    old, new = pick(sizes), pick(SIZES)
    specs[:] = [Spec(tuple(new if n == old else n for n in x.shape), x.dtype) for x in specs]
    attrs.update({name: tuple(new if n == old else n for n in attrs[name]) for name in shapes})


def _convert(specs, attrs, pick):
    old, new = pick([x.dtype for x in specs]), pick(DTYPES)
    specs[:] = [Spec(x.shape, new if x.dtype == old else x.dtype) for x in specs]


def _reshape(specs, attrs, pick):
    """Add, remove or change an axis, in one operand or in all."""
    start, count, sizes = pick(range(5)), pick([0, 1, 1, 9]), pick([(), (), *zip(SIZES)])
    for i in pick([range(len(specs)), *zip(range(len(specs)))]):
        shape, dtype = specs[i]
        specs[i] = Spec((*shape[:start], *sizes, *shape[start + count :]), dtype)


def _change_operand(specs, attrs, pick):
    """Drop, duplicate or convert one operand, and perhaps pass it as an attribute."""
    if specs:
        i = pick(range(len(specs)))
        x = specs[i]
        specs[i : i + 1] = pick([[], [x, x], [Spec(x.shape, pick(DTYPES))]])
        attrs.update(pick([{}, {}, {pick(KEYS): tuple(x)}]))


CHANGES = [
    *[_alter_attribute, _resize] * 3,
    *[_replace_attribute, _convert, _reshape] * 2,
    _drop_attribute,
    _change_operand,
]


def verified(record, specs, attrs):
    """Return the graph of this command, or None if the verifier rejects it."""
    try:
        results = record.infer(specs, attrs)
    except Exception:
        results = []
    with contextlib.suppress(pt.TapeError):
        verify_graph(graph := single(record, specs, attrs, results))
        return graph
    return None


def is_small(graph):
    return all(math.prod(n or 1 for n in spec.shape) <= SMALL for spec in graph.values)


def data_for(specs):
    """Return random operands. Vectors are sorted, because `searchsorted` requires that."""
    rng = np.random.default_rng(0)
    arrays = [op.random_array(rng, *spec) for spec in specs]
    return [x[np.argsort(x.real.astype(float))] if x.ndim == 1 else x for x in arrays]


def agree(found, expected, attrs):
    """Compare results loosely, unless an attribute is too extreme for float32 to match float64."""
    numbers = [n for x in attrs.values() for n in (x if isinstance(x, tuple) else [x])]
    if any(isinstance(n, float) and n != 0 and not 1e-8 < abs(n) < 1e5 for n in numbers):
        return
    for a, b in zip(found, expected, strict=True):
        if kind(a.dtype) in "fc":
            tolerance = 0.05 if a.dtype.itemsize == 2 else 1e-3
            a, b = a.astype(complex), b.astype(complex)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(a, b)


@functools.cache
def _host():
    return pt.Engine("reference")


def _differentiate(record, arrays, attrs):
    with _host().activate():
        operands = [pt.asarray(x, requires_grad=kind(x.dtype) in "fc") for x in arrays]
        found = record.apply(*operands, **attrs)
        first = found[0] if isinstance(found, tuple) else found
        if first.requires_grad:
            first.backward(pt.ones_like(first))


def is_legitimate_refusal(error, decomposed):
    """Return whether a CompileError is the documented limit of 32-bit indices.

    A command with small operands and results can still decompose into a view of 2**31 elements or
    more, such as a heavily padded input. Every other refusal is a bug.
    """
    has_huge_tensor = any(spec.size >= 2**31 for spec in decomposed.values)
    return has_huge_tensor and re.search("32.bit", str(error)) is not None


def check_command(record, specs, attrs, target):
    graph = verified(record, specs, attrs)
    if graph is None:
        return
    assert all(type(n) is int and n >= 0 for spec in graph.values for n in spec.shape)
    assert all(isinstance(spec.dtype, np.dtype) for spec in graph.values)
    if not is_small(graph):
        return
    parts = decompose(graph, target)
    try:
        Planner(graph, 0, target, Options(strict=True)).plan()
    except pt.CompileError as error:
        if not is_legitimate_refusal(error, parts):
            raise
    if is_small(parts):
        arrays = data_for(specs)
        agree(interpret(parts, arrays), interpret(graph, arrays), attrs)
        if record.differentiable:
            _differentiate(record, arrays, attrs)


def check(data):
    check_command(*command_of(data))
