"""PyTorch's results for seeded inputs, which stand in a JSON file beside the test that uses them.

To store a test's again, with PyTorch installed: `python -m tests.nn.test_against_pytorch`.
"""

import functools
import json
from pathlib import Path

import numpy as np

from tests.support import normal


def digest(tensor):
    """An array as its shape and two random projections."""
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
    """`constant(array)`; `leaf(*shape)`, a seeded tensor that needs a gradient; and those made."""
    leaves = []

    def constant(array):
        return make(array.astype(dtype) if array.dtype.kind == "f" else array)

    def leaf(*shape, at=None):
        data = normal(*shape, seed=len(leaves)) if at is None else np.broadcast_to(at, shape)
        leaves.append(make(data.astype(dtype), requires_grad=True))
        return leaves[-1]

    return constant, leaf, leaves


def seed_weights(model, constant, scale=0.4):
    """The same weights in either library, by their names."""
    weights = {
        name: constant(normal(*p.shape, seed=sum(name.encode())) * scale)
        for name, p in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False)
    return model
