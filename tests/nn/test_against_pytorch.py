"""PyTorch's results for seeded inputs, in float64.

Each array is stored as its shape and two random projections. To store them again, with PyTorch
installed: `python -m tests.nn.test_against_pytorch`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import polytape as pt
from tests.nn.pytorch_cases import CASES
from tests.support import close, normal

STORED = Path(__file__).with_name("pytorch.json")
OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "adamw": ("AdamW", {}),
    "adamw_options": ("AdamW", {"betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.5}),
}


def values_and_gradients(library, make, case, dtype=float):
    leaves = []

    def constant(array):
        return make(array.astype(dtype) if array.dtype.kind == "f" else array)

    def leaf(*shape, at=None):
        data = normal(*shape, seed=len(leaves)) if at is None else np.broadcast_to(at, shape)
        leaves.append(make(data.astype(dtype), requires_grad=True))
        return leaves[-1]

    found = case(library.nn.functional, constant, leaf)
    found = found if isinstance(found, tuple) else (found,)
    if leaves:
        sum((y * (y + 1)).sum() for y in found if y.requires_grad).backward()
    return [*found, *(x.grad for x in leaves)]


def trained(library, make, name):
    """The second tensor has no gradient at first, so its count of steps starts late."""
    a, b = (make(normal(3, seed=seed), requires_grad=True) for seed in (0, 1))
    kind, options = OPTIMIZERS[name]
    optimizer = getattr(library.optim, kind)(
        [{"params": [a]}, {"params": [b], "lr": 0.02}], lr=0.05, **options
    )
    for step in range(6):
        optimizer.zero_grad()
        ((a * a * b).sum() if step > 1 else (a * a).sum()).backward()
        optimizer.step()
    return [a, b]


def results(library, make, name):
    if name in CASES:
        return values_and_gradients(library, make, CASES[name])
    return trained(library, make, name)


def digest(tensor):
    array = np.array(tensor.tolist(), float)
    projections = normal(2, array.size) @ array.ravel() / np.sqrt(max(array.size, 1))
    return [*array.shape, *(float(f"{p:.9g}") for p in projections)]


@pytest.mark.parametrize("name", [*CASES, *OPTIMIZERS])
def test_the_reference_gives_pytorchs_results(reference, name):
    expected = json.loads(STORED.read_text())[name]
    for found, stored in zip(results(pt, pt.asarray, name), expected, strict=True):
        close(digest(found), stored, 1e-6 if name in CASES else 1e-5)


@pytest.mark.parametrize("name", [n for n in CASES if not n[-1].isdigit() or n.endswith("s3")][::4])
def test_a_compiled_call_gives_them_too(engine, name):
    call = pt.jit(lambda: values_and_gradients(pt, pt.asarray, CASES[name], np.float32))
    for found, stored in zip(call(), json.loads(STORED.read_text())[name], strict=True):
        close(digest(found), stored, 1e-4)


if __name__ == "__main__":
    import torch

    found = {n: [*map(digest, results(torch, torch.tensor, n))] for n in (*CASES, *OPTIMIZERS)}
    lines = [f'"{name}": {json.dumps(digests)}' for name, digests in found.items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
