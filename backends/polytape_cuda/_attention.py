"""Offers the kernels of attention.cu for attention in half precision, and for its gradient."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

import numpy as np

from polytape.kernel import Candidate
from polytape.op import Spec
from polytape.plugin import Call, Graph, KernelDevice, Limits, Source, library_attention
from polytape_cuda._dialect import CudaDialect

_HALVES = {"float16": "f16", "bfloat16": "bf16"}
_PANEL_BYTES = 8192
_REGISTERS = 65536


class _Variant(NamedTuple):
    """Hopper's instructions or Ampere's, on blocks of so many threads."""

    instruction: str
    threads: int


def flash(body: Graph, device: KernelDevice, limits: Limits) -> list[Candidate]:
    if not (issubclass(device.dialect, CudaDialect) and limits.tensor_cores):
        return []
    problem = library_attention(body, limits)
    if (
        problem is None
        or problem.dtype.name not in _HALVES
        or not (1e-6 < problem.scale < 1e6 and problem.depth <= 128 and problem.queries >= 4)
        or problem.heads * max(problem.queries, problem.keys) > 32 * limits.grid
    ):
        return []
    instructions = ["wgmma"] * (getattr(device, "architecture", "") == "sm_90a") + ["mma"]
    sizes = {
        "HEADS": problem.heads,
        "QUERIES": problem.queries,
        "KEYS": problem.keys,
        "DEPTH": problem.depth,
        "CAUSAL": int(problem.causal),
        "SCALE": f"{problem.scale!r}f",
        "HALF": f'"{_HALVES[problem.dtype.name]}"',
        "BFLOAT": int(problem.dtype.name == "bfloat16"),
        "ENTER": device.dialect.START + device.dialect.WAIT,
    }
    for name, rows in problem.operands.items():
        sizes |= {f"{name.upper()}_START": rows.start, f"{name.upper()}_STRIDE": rows.stride}
    reads, figures = [rows.value for rows in problem.operands.values()], len(body.values)

    def call(variant: _Variant, kernel: str, rows: int, *ports: tuple[int, ...]) -> Call:
        blocks = problem.heads * -(-rows // (variant.threads // 2))
        return Call("flash", _source(kernel, variant, problem.depth, sizes), *ports, blocks)  # type: ignore[call-arg,arg-type]

    found = []
    for variant in (_Variant(name, threads) for name in instructions for threads in (128, 256)):
        if variant.threads > limits.threads:
            continue
        steps: tuple[Call, ...]
        scratch: tuple[Spec, ...] = ()
        if "grad" in problem.operands:
            of_query, *others = body.outputs
            steps = (
                call(variant, "of_queries", problem.queries, tuple(reads), (of_query, figures)),
                call(variant, "of_keys", problem.keys, (*reads[:4], figures), tuple(others)),
            )
            padded = problem.queries + -problem.queries % 64
            scratch = (Spec((problem.heads, padded, 2), np.dtype(np.float32)),)
        else:
            steps = (call(variant, "forward", problem.queries, tuple(reads), body.outputs),)
        name = f"flash-{variant.instruction}-{variant.threads}"
        found.append(Candidate(name, (*problem.before, *steps), scratch, preferred=True))
    return found


def _source(kernel: str, variant: _Variant, depth: int, sizes: Mapping[str, object]) -> Source:
    panels = -(-depth // 64)
    # What a thread needs without spilling says how many blocks share a core.
    registers = {"forward": (128, 168), "of_queries": (168, 255)}.get(kernel, (255, 255))
    stages = 3 if panels == 1 else 2
    settings = {
        **sizes,
        kernel.upper(): 1,
        "WGMMA": int(variant.instruction == "wgmma"),
        "THREADS": variant.threads,
        "BLOCKS": _REGISTERS // (registers[panels - 1] * variant.threads),
        "STAGES": stages,
    }
    text = "".join(f"#define {name} {value}\n" for name, value in settings.items()) + _text()
    name = f"attention_{kernel}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    # The tiles start at a multiple of 1024 bytes, and a stage may have 512 bytes of figures.
    shared = 1024 + stages * (2 * panels * _PANEL_BYTES + 512)
    return Source(name, f"#define NAME {name}\n{text}", variant.threads, 0, 0, shared)


@functools.cache
def _text() -> str:
    return resources.files("polytape_cuda").joinpath("attention.cu").read_text(encoding="utf-8")
