"""`nn.functional` against PyTorch, in float64."""

import numpy as np
import pytest

import polytape as pt
from tests.nn.pytorch_cases import CASES
from tests.pytorch import digest, makers, store, stored
from tests.support import close


def values_and_gradients(library, make, case, dtype=float):
    constant, leaf, leaves = makers(make, dtype)
    found = case(library.nn.functional, constant, leaf)
    found = found if isinstance(found, tuple) else (found,)
    if leaves:
        sum((y * (y + 1)).sum() for y in found if y.requires_grad).backward()
    return [*found, *(x.grad for x in leaves)]


@pytest.mark.parametrize("name", CASES)
def test_the_reference_gives_pytorchs_results(reference, name):
    results = values_and_gradients(pt, pt.asarray, CASES[name])
    for found, expected in zip(results, stored(__file__)[name], strict=True):
        close(digest(found), expected, 1e-6)


@pytest.mark.parametrize("name", [n for n in CASES if not n[-1].isdigit() or n.endswith("s3")][::4])
def test_a_compiled_call_matches_pytorch(engine, name):
    call = pt.jit(lambda: values_and_gradients(pt, pt.asarray, CASES[name], np.float32))
    for found, expected in zip(call(), stored(__file__)[name], strict=True):
        close(digest(found), expected, 1e-4)


if __name__ == "__main__":
    import torch

    results = {n: values_and_gradients(torch, torch.tensor, case) for n, case in CASES.items()}
    store(__file__, {name: [*map(digest, found)] for name, found in results.items()})
