"""Stores PyTorch's results for seeded inputs in a JSON file next to the test that uses them.

To regenerate a file, install PyTorch and run its test module, as in
`python -m tests.nn.test_against_pytorch`.
"""

import functools
import json
from pathlib import Path

import numpy as np

from tests.support import normal


def digest(tensor):
    """Summarize an array as its shape and two random projections."""
    array = np.array(tensor.tolist(), float)
    projections = normal(2, array.size) @ array.ravel() / np.sqrt(max(array.size, 1))
    return [*array.shape, *rounded(projections)]


def rounded(numbers):
    return [float(f"{number:.9g}") for number in numbers]


def _file(test):
    return Path(test).with_name(Path(test).stem.removeprefix("test_") + ".json")


@functools.cache
def stored(test):
    return json.loads(_file(test).read_text())


def store(test, results):
    lines = [f'"{name}": {json.dumps(found)}' for name, found in results.items()]
    _file(test).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def makers(make, dtype):
    """Return `constant(array)`, `leaf(*shape)` and the list of leaves created so far.

    A leaf is a seeded random tensor that requires a gradient.
    """
    leaves = []

    def constant(array):
        return make(array.astype(dtype) if array.dtype.kind == "f" else array)

    def leaf(*shape, at=None):
        data = normal(*shape, seed=len(leaves)) if at is None else np.broadcast_to(at, shape)
        leaves.append(make(data.astype(dtype), requires_grad=True))
        return leaves[-1]

    return constant, leaf, leaves


def seed_weights(model, constant, scale=0.4):
    """Seed each weight by its name, so that both libraries get the same values."""
    weights = {
        name: constant(normal(*p.shape, seed=sum(name.encode())) * scale)
        for name, p in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False)
    return model
