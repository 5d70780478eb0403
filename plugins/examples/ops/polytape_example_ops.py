"""Two ops for Polytape: one is a scalar expression, and one has a workgroup kernel of its own."""

from collections.abc import Sequence

import numpy as np

import polytape as pt
from polytape import kernel as k
from polytape import op
from polytape.plugin import Graph, Limits, hookimpl

POLYTAPE_API = 1


@op.elementwise(reference=lambda x: x / np.hypot(x, 1))
def squash(x: k.Scalar) -> k.Scalar:
    return x / k.hypot(x, k.constant(1, x.dtype))


def rule(x: op.Spec) -> op.Spec:
    if len(x.shape) != 1:
        raise pt.ShapeError(f"takes a vector, not {x.shape}")
    return op.Spec(x.shape, op.check_kinds("f", x))


def reference(x: np.ndarray) -> np.ndarray:
    return (np.roll(x, 1).astype(float) + 2 * x.astype(float) + np.roll(x, -1)) / 4


def samples(rng: np.random.Generator, dtype: np.dtype) -> list[op.Sample]:
    vectors = [op.random_array(rng, (size,), dtype) for size in (1001, 64, 1, 0)]
    return [op.Sample(str(x.size), (x,), terms=3, smooth=True) for x in vectors]


@op.template(rule=rule, reference=reference, samples=samples)
def blur(body: Graph, limits: Limits) -> list[k.Candidate]:
    (size,), threads = body.values[body.inputs[0]].shape, min(limits.threads, 64)

    def emit(memory: Sequence[k.Memory], workgroup: k.Index) -> None:
        x, y, me = memory[body.inputs[0]], memory[body.outputs[0]], k.thread()
        tile, start = k.local(x.dtype, threads), workgroup * (threads - 2)
        tile.store(me, x.load((start + me - 1) % size))  # With a neighbour at each end.
        k.barrier()
        with k.below(me, threads - 2) as i, k.below(start + i, size) as place:
            y.store(place, (tile.load(i) + 2 * tile.load(i + 1) + tile.load(i + 2)) / 4)

    return [k.Candidate("tiled", (k.Part(threads, -(-size // (threads - 2)), emit),))]


squash.gradient(lambda grad, x: grad / pt.hypot(x, 1) ** 3)
blur.gradient(lambda grad, x: blur(grad))  # It is linear, and its matrix is symmetric.


@hookimpl
def polytape_ops() -> list[op.Op]:
    return [squash, blur]
