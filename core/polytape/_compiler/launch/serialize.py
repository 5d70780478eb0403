"""Converts a plan to JSON and back, for the plan cache. This is not a format that users store."""

from __future__ import annotations

import base64
import functools
import json
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec, named
from polytape._base.registry import registry
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import Guard
from polytape._base.symbolic.sizes import Real, Size, real, size_of, terms_of
from polytape._compiler.launch.plan import (
    Dispatch,
    LibraryCall,
    Plan,
    Region,
    SlabOffset,
    Split,
    Store,
    Summary,
)
from polytape._compiler.launch.switch import Switch, Version
from polytape._compiler.memory.arenas import MemoryPlan
from polytape._kernel.ir import TensorMap
from polytape._kernel.printer import Source
from polytape._tape.dimensions import all_commands
from polytape._tape.graph import Graph, single
from polytape._tape.origin import Origin
from polytape._templates.gemm.library import Gemm, Strides


def is_serializable(plan: Plan) -> bool:
    """Return whether the plan is all data: it has no host step, and no opaque library handle."""
    calls = [d.code for d in plan.dispatches if isinstance(d.code, LibraryCall)]
    return not plan.host_steps and all(type(call.handle) is Gemm for call in calls)


def origins_of(graph: Graph) -> dict[Origin | None, int]:
    """Number the graph's origins in the order of their first use."""
    distinct = dict.fromkeys(command.origin for command in all_commands(graph))
    return {origin: number for number, origin in enumerate(distinct)}


def encode_plan(plan: Plan, graph: Graph) -> bytes:
    """Encode the plan of a graph. The graph's constants and origins are stored as references."""
    origins, constant_ids = (
        origins_of(graph),
        {id(x): value for value, x in graph.constants.items()},
    )
    sources = {d.code.name: d.code for d in plan.dispatches if isinstance(d.code, Source)}

    def constant(array: np.ndarray) -> int | str:
        value = constant_ids.get(id(array))
        return base64.b64encode(array.tobytes()).decode() if value is None else value

    def dispatch(d: Dispatch) -> dict[str, Any]:
        summary = vars(d.summary) | {
            "origins": [origins[origin] for origin in d.summary.origins],
            "stores": [[*_encode_spec(store.spec), store.reason] for store in d.summary.stores],
        }
        gemm = None if isinstance(d.code, Source) else d.code.handle
        return vars(d) | {
            "code": [d.code.name, gemm and [gemm.dtype.name, *astuple(gemm)[1:]]],
            "summary": summary,
        }

    fields = vars(plan) | {
        "buffers": list(map(_encode_spec, plan.buffers)),
        "constants": [[buffer, constant(array)] for buffer, array in plan.constants.items()],
        "segments": [list(map(dispatch, x)) for x in plan.segments if isinstance(x, tuple)],
        "memory": [plan.memory.arenas, list(plan.memory.offsets.items())],
        "sources": [astuple(source) for source in sources.values()],
    }
    fields |= {
        "guards": _encode_guards(plan.guards),
        "switches": [
            [x.features, [[_encode_guards(guards), *rest] for guards, *rest in x.versions]]
            for x in plan.switches
        ],
        "tables": [[b, x.commands[0].op.name, x.commands[0].attrs] for b, x in plan.tables.items()],
    }
    atoms: dict[poly.Atom, int] = {}
    table: list[Any] = []

    def polynomial(p: poly.Polynomial) -> list[Any]:
        for atom in (x for monomial, _ in p for x in monomial if x not in atoms):
            table.append(
                [atom.kind, *map(polynomial, atom.operands)]
                if atom.operands
                else ["", atom.variable]
            )
            atoms[atom] = len(atoms)
        return [[c, *map(atoms.get, monomial)] for monomial, c in p]

    def other(value: Any) -> Any:
        if type(value) is Size:
            return {"$size": polynomial(value.terms)}
        if type(value) is Real:
            return {"$real": [value.symbol, *value.operands]}
        return {"$dtype": value.name} if isinstance(value, np.dtype) else sorted(value)

    text = json.dumps(fields, separators=(",", ":"), default=other)
    return f"{json.dumps(table)}\n{text}".encode()


def _encode_guards(guards: tuple[Guard, ...]) -> list[Any]:
    return [[size_of(guard.difference), guard.relation] for guard in guards]


def _decode_guards(guards: list[Any]) -> tuple[Guard, ...]:
    return tuple(Guard(terms_of(size), relation) for size, relation in guards)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _load(data: bytes) -> Any:
    table, _, text = data.partition(b"\n")
    atoms: list[poly.Polynomial] = []

    @functools.cache
    def polynomial(terms: tuple[tuple[int, ...], ...]) -> poly.Polynomial:
        products = (
            functools.reduce(poly.multiply, (atoms[i] for i in factors), poly.constant(c))
            for c, *factors in terms
        )
        return functools.reduce(poly.add, products, ())

    def other(fields: dict[str, Any]) -> Any:
        if "$size" in fields:
            return size_of(polynomial(_tuples(fields["$size"])))
        if "$real" in fields:
            return real(*fields["$real"])
        return named(fields["$dtype"]) if "$dtype" in fields else fields

    for kind, *operands in _tuples(json.loads(table)):
        if kind:
            atoms.append(poly.apply(kind, *map(polynomial, operands)))
        else:
            atoms.append(poly.unknown(poly.Variable(*operands[0])))
    return json.loads(text, object_hook=other)


def _decode_source(*fields: Any) -> Source:
    maps = (TensorMap(slot, offset, *map(tuple, sizes)) for slot, offset, *sizes in fields[-1])
    return replace(Source(*fields), tensor_maps=tuple(maps))


def decode_plan(data: bytes, graph: Graph) -> Plan:
    """Decode what `encode_plan` made for a graph that is equal to this one."""
    fields = _load(data)
    origins: list[Any] = list(origins_of(graph))
    buffers = tuple(_decode_spec(*spec) for spec in fields["buffers"])
    sources = {source[0]: _decode_source(*source) for source in fields["sources"]}

    def constant(buffer: int, stored: int | str) -> np.ndarray:
        if isinstance(stored, int):
            return graph.constants[stored]
        shape, dtype = buffers[buffer]
        return np.frombuffer(base64.b64decode(stored), dtype).reshape(shape)

    def code(name: str, gemm: list[Any] | None) -> Source | LibraryCall:
        if gemm is None:
            return sources[name]
        dtype, batch, m, n, k, a, b, bias = gemm
        return LibraryCall(name, Gemm(named(dtype), batch, m, n, k, Strides(*a), Strides(*b), bias))

    def dispatch(d: dict[str, Any]) -> Dispatch:
        summary = d["summary"] | {
            "parts": tuple(d["summary"]["parts"]),
            "ops": tuple(d["summary"]["ops"]),
            "origins": tuple(origins[number] for number in d["summary"]["origins"]),
            "stores": tuple(Store(_decode_spec(*x[:2]), x[2]) for x in d["summary"]["stores"]),
        }
        return Dispatch(
            code(*d["code"]),
            tuple(Region(*region) for region in d["regions"]),
            tuple(SlabOffset(*x) if isinstance(x, list) else x for x in d["scalars"]),
            tuple(d["grid"]),
            frozenset(d["reads"]),
            frozenset(d["writes"]),
            Summary(**summary),
            d["share"],
            d["split"] and Split(*d["split"]),
            _tuples(d["version"]),
        )

    arenas, offsets = fields["memory"]
    return Plan(
        buffers=buffers,
        inputs=tuple(fields["inputs"]),
        outputs=tuple(fields["outputs"]),
        updated=frozenset(fields["updated"]),
        constants={buffer: constant(buffer, stored) for buffer, stored in fields["constants"]},
        segments=tuple(tuple(map(dispatch, segment)) for segment in fields["segments"]),
        memory=MemoryPlan(tuple(arenas), {buffer: tuple(where) for buffer, where in offsets}),
        slab=frozenset(fields["slab"]),
        hoisted=fields["hoisted"],
        hoisted_inputs=frozenset(fields["hoisted_inputs"]),
        candidates=tuple(fields["candidates"]),
        guards=_decode_guards(fields["guards"]),
        switches=tuple(
            Switch(
                tuple(features),
                tuple(Version(_decode_guards(x), *_tuples(rest)) for x, *rest in versions),
            )
            for features, versions in fields["switches"]
        ),
        tables={
            buffer: single(
                registry[op], [], {k: _tuples(x) for k, x in attrs.items()}, [buffers[buffer]]
            )
            for buffer, op, attrs in fields["tables"]
        },
    )


def _encode_spec(spec: Spec) -> tuple[tuple[int, ...], str]:
    return spec.shape, spec.dtype.name


def _decode_spec(shape: list[int], dtype: str) -> Spec:
    return Spec(tuple(shape), named(dtype))
