"""Two example ops: a scalar expression, and an op with its own workgroup kernel."""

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


def infer_shape(x: op.Spec) -> op.Spec:
    if len(x.shape) != 1:
        raise pt.ShapeError(f"takes a vector, not {x.shape}")
    return op.Spec(x.shape, op.check_kinds("f", x))


def reference(x: np.ndarray) -> np.ndarray:
    return (np.roll(x, 1).astype(float) + 2 * x.astype(float) + np.roll(x, -1)) / 4


def samples(rng: np.random.Generator, dtype: np.dtype) -> list[op.Sample]:
    vectors = [op.random_array(rng, (size,), dtype) for size in (1001, 64, 1, 0)]
    return [op.Sample(str(x.size), (x,), terms=3, smooth=True) for x in vectors]


@op.template(rule=infer_shape, reference=reference, samples=samples)
def blur(body: Graph, limits: Limits) -> list[k.Candidate]:
    (size,), threads = body.values[body.inputs[0]].shape, min(limits.threads, 64)

    def emit(memory: Sequence[k.Memory], workgroup: k.Index) -> None:
        x, y, thread = memory[body.inputs[0]], memory[body.outputs[0]], k.thread()
        tile, start = k.local(x.dtype, threads), workgroup * (threads - 2)
        tile.store(
            thread, x.load((start + thread - 1) % size)
        )  # The tile has a halo of one element.
        k.barrier()
        with k.below(thread, threads - 2) as i, k.below(start + i, size) as position:
            y.store(position, (tile.load(i) + 2 * tile.load(i + 1) + tile.load(i + 2)) / 4)

    return [k.Candidate("tiled", (k.Part(threads, -(-size // (threads - 2)), emit),))]


squash.gradient(lambda grad, x: grad / pt.hypot(x, 1) ** 3)
blur.gradient(lambda grad, x: blur(grad))  # The op is linear and its matrix is symmetric.


@hookimpl
def polytape_ops() -> list[op.Op]:
    return [squash, blur]
