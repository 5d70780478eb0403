"""Ops' rules, which are all that stands between a tape's commands and the code that runs them.

An input picks a conformance sample and alters its attributes and operands. If the verifier takes
the command, then its reference, its decomposition, its gradient and its kernels must take it too.
"""

import contextlib
import functools
import math
from types import SimpleNamespace

import numpy as np

import polytape as pt
from polytape import op
from polytape._base.dtypes import NAMES, Spec, kind, named
from polytape._base.lru import Lru
from polytape._compiler import compile_graph
from polytape._compiler.decompose import decompose
from polytape._compiler.target import Options, Target
from polytape._device import Limits
from polytape._tape.graph import single
from polytape._tape.interpreter import interpret
from polytape._tape.verify import verify_graph
from polytape_cuda._dialect import OverlappingDialect
from polytape_opencl._dialect import OpenClDialect

MODULES = ("polytape._ops", "polytape.op")
FLAGS = ["-max_len=32", "-len_control=0"]
SMALL = 1 << 17  # Elements. A larger tensor is work that the tape has asked for.
DTYPES = [named(name) for name in NAMES]
SIZES = [0, 1, 2, 3, 4, 5, 8, 17, 64, 130, 300, 2**31, 2**40]
INTEGERS = [*SIZES, -1, -2, -9, 2**15, 2**30, 2**31 - 1, 2**32, 2**63 - 1, -(2**31), -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 3.0, 1e-320, 1e-40, 1e39, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", "int8", "int4", "fp8", "float16", "float32", "nearest", "linear", "corners", "*/ x("]
VALUES = [*INTEGERS, *FLOATS, *TEXTS, *DTYPES, None, True, False, (), (0,), (1, 1), ((1,),), (0.5,)]
KEYS = ["x", "x2", "bias", "starts", "result", "dtype", "axis", "shape", "causal", "self"]


def _target(dialect, **limits):
    """A device that prints kernels, and has no driver to build them."""
    device = SimpleNamespace(dialect=dialect, compile=lambda sources, cache: list(sources))
    return Target(device, "none", Limits(**limits), "", None, Lru(1), lambda body: [])


TARGETS = [
    _target(OverlappingDialect, threads=1024, subgroup=32, overlaps=True, bindings=64),
    _target(OpenClDialect, cpu=True, cores=2, local_bytes=1 << 18),
]


@functools.cache
def ops():
    """Those with samples. Of the many that share the usual elementwise rule, a few will do."""
    found = sorted((each for each in op.registered() if each.samples), key=lambda each: each.name)
    usual = [each for each in found if each.rule.__name__ == "usual_rule"]
    return [each for each in found if each not in usual or each.name in ("add", "abs", "less")]


@functools.cache
def samples(record):
    """The operands' specs and the attributes of each, in the narrower dtypes that the op takes."""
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
    """The op, the operands' specs, the attributes and the target that these bytes stand for."""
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
    """A value of the same type, or a tuple with one item changed, dropped or doubled."""
    if isinstance(value, tuple) and value:
        i = pick(range(len(value)))
        middle = pick([(_altered(value[i], pick),)] * 4 + [(), (value[i],) * 2, (pick(VALUES),)])
        return (*value[:i], *middle, *value[i + 1 :])
    if type(value) is int:
        near = [n for n in (value + 1, value - 1, -value) if -(2**63) <= n < 2**63]
        return pick([*near, *near, *INTEGERS])
    return pick({bool: [False, True], float: FLOATS, str: TEXTS}.get(type(value), DTYPES))


def _alter_attribute(specs, attrs, pick):
    if name := pick(list(attrs)):
        attrs[name] = _altered(attrs[name], pick)


def _replace_attribute(specs, attrs, pick):
    attrs[pick([*attrs, *attrs, *KEYS])] = pick(VALUES)


def _drop_attribute(specs, attrs, pick):
    attrs.pop(pick(list(attrs)), None)


def _resize(specs, attrs, pick):
    """One size becomes another everywhere, so that what fitted together mostly still does."""
    shapes = [name for name in ("shape", "sizes", "part") if isinstance(attrs.get(name), tuple)]
    sizes = [n for shape in [x.shape for x in specs] + [attrs[x] for x in shapes] for n in shape]
    old, new = pick(sizes), pick(SIZES)
    specs[:] = [Spec(tuple(new if n == old else n for n in x.shape), x.dtype) for x in specs]
    attrs.update({name: tuple(new if n == old else n for n in attrs[name]) for name in shapes})


def _convert(specs, attrs, pick):
    old, new = pick([x.dtype for x in specs]), pick(DTYPES)
    specs[:] = [Spec(x.shape, new if x.dtype == old else x.dtype) for x in specs]


def _reshape(specs, attrs, pick):
    """An axis comes, goes or changes, in one operand or in all."""
    start, count, sizes = pick(range(5)), pick([0, 1, 1, 9]), pick([(), (), *zip(SIZES)])
    for i in pick([range(len(specs)), *zip(range(len(specs)))]):
        shape, dtype = specs[i]
        specs[i] = Spec((*shape[:start], *sizes, *shape[start + count :]), dtype)


def _change_operand(specs, attrs, pick):
    """One is dropped, doubled or converted, or poses as an attribute."""
    if specs:
        x = specs[i := pick(range(len(specs)))]
        specs[i : i + 1] = pick([[], [x, x], [Spec(x.shape, pick(DTYPES))]])
        attrs.update(pick([{}, {}, {pick(KEYS): tuple(x)}]))


CHANGES = [
    *[_alter_attribute, _resize] * 3,
    *[_replace_attribute, _convert, _reshape] * 2,
    _drop_attribute,
    _change_operand,
]


def verified(record, specs, attrs):
    """The graph of this command, or None if the verifier refuses it."""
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
    """Vectors are in order, as a search needs them."""
    rng = np.random.default_rng(0)
    arrays = [op.random_array(rng, *spec) for spec in specs]
    return [x[np.argsort(x.real.astype(float))] if x.ndim == 1 else x for x in arrays]


def agree(found, expected, attrs):
    """Roughly, and not where an attribute is so extreme that float32 and float64 part ways."""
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


def check_command(record, specs, attrs, target):
    graph = verified(record, specs, attrs)
    if graph is None:
        return
    assert all(type(n) is int and n >= 0 for spec in graph.values for n in spec.shape)
    assert all(isinstance(spec.dtype, np.dtype) for spec in graph.values)
    if not is_small(graph):
        return
    parts = decompose(graph, target)
    with contextlib.suppress(pt.CompileError):
        compile_graph(graph, 0, target, Options(strict=True))
    if is_small(parts):
        arrays = data_for(specs)
        agree(interpret(parts, arrays), interpret(graph, arrays), attrs)
        if record.differentiable:
            _differentiate(record, arrays, attrs)


def check(data):
    check_command(*command_of(data))
