"""Offers the kernels of attention.cu for fp16 and bf16 attention, and for its gradient."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

import numpy as np

from polytape.kernel import Candidate
from polytape.op import Spec
from polytape.plugin import Call, DeviceSpec, Graph, Source, library_attention
from polytape_cuda._dialect import dialect_for

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_PANEL_BYTES = 8192
_REGISTERS = 65536


class _Variant(NamedTuple):
    """The MMA instruction, Hopper's `wgmma` or Ampere's `mma`, and the size of a thread block."""

    instruction: str
    threads: int


def flash(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Offer each variant that the device can run, if the group is attention that they support."""
    if spec.backend != "cuda" or not spec.matrix_units:
        return []
    problem = library_attention(body, spec)
    if (
        problem is None
        or problem.dtype.name not in _PTX_TYPES
        or not 1e-6 < problem.scale < 1e6
        or problem.depth > 128
        or problem.queries < 4
        or problem.heads * max(problem.queries, problem.keys) > 32 * spec.grid
    ):
        return []
    instructions = ["wgmma", "mma"] if spec.architecture == "sm_90a" else ["mma"]
    dialect = dialect_for(spec)
    macros = {
        "HEADS": problem.heads,
        "QUERIES": problem.queries,
        "KEYS": problem.keys,
        "DEPTH": problem.depth,
        "CAUSAL": int(problem.causal),
        "SCALE": f"{problem.scale!r}f",
        "HALF": f'"{_PTX_TYPES[problem.dtype.name]}"',
        "BFLOAT": int(problem.dtype.name == "bfloat16"),
        "PROLOGUE": dialect.START + dialect.WAIT,
    }
    for name, rows in problem.operands.items():
        macros |= {f"{name.upper()}_START": rows.start, f"{name.upper()}_STRIDE": rows.stride}
    reads, stats = [rows.value for rows in problem.operands.values()], len(body.values)

    def call(
        variant: _Variant, kernel: str, rows: int, reads: tuple[int, ...], writes: tuple[int, ...]
    ) -> Call:
        blocks = problem.heads * -(-rows // (variant.threads // 2))
        return Call("flash", _source(kernel, variant, problem.depth, macros), reads, writes, blocks)

    found = []
    for variant in (_Variant(name, threads) for name in instructions for threads in (128, 256)):
        if variant.threads > spec.threads:
            continue
        steps: tuple[Call, ...]
        scratch: tuple[Spec, ...] = ()
        if "grad" in problem.operands:
            grad_query, *others = body.outputs
            steps = (
                call(variant, "grad_queries", problem.queries, tuple(reads), (grad_query, stats)),
                call(variant, "grad_keys", problem.keys, (*reads[:4], stats), tuple(others)),
            )
            padded = problem.queries + -problem.queries % 64
            scratch = (Spec((problem.heads, padded, 2), np.dtype(np.float32)),)
        else:
            steps = (call(variant, "forward", problem.queries, tuple(reads), body.outputs),)
        name = f"flash-{variant.instruction}-{variant.threads}"
        found.append(Candidate(name, (*problem.before, *steps), scratch, preferred=True))
    return found


def _source(kernel: str, variant: _Variant, depth: int, macros: Mapping[str, object]) -> Source:
    panels = -(-depth // 64)
    # The registers that a thread needs to avoid spills determine how many blocks share an SM.
    registers = {"forward": (128, 168), "grad_queries": (168, 255)}.get(kernel, (255, 255))
    stages = 3 if panels == 1 else 2
    definitions = {
        **macros,
        kernel.upper(): 1,
        "WGMMA": int(variant.instruction == "wgmma"),
        "THREADS": variant.threads,
        "BLOCKS": _REGISTERS // (registers[panels - 1] * variant.threads),
        "STAGES": stages,
    }
    text = "".join(f"#define {name} {value}\n" for name, value in definitions.items()) + _text()
    name = f"attention_{kernel}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    # The tiles are aligned to 1024 bytes, and each stage may have 512 bytes of statistics.
    shared = 1024 + stages * (2 * panels * _PANEL_BYTES + 512)
    return Source(name, f"#define NAME {name}\n{text}", variant.threads, 0, 0, shared)


@functools.cache
def _text() -> str:
    return resources.files("polytape_cuda").joinpath("attention.cu").read_text(encoding="utf-8")
