"""Helpers that several test folders share."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from polytape.plugin import DeviceSpec

ROOT = Path(__file__).parent.parent
KERNEL_BACKENDS = ("webgpu", "opencl", "cuda")
BACKENDS = ("reference", *KERNEL_BACKENDS)
LARGE_GPU = {"cpu": False, "cores": 132}
UNCHAINED = LARGE_GPU | {"chain": 0}


def require(name, reason):
    """Skip the test because `name` is missing, or fail it if POLYTAPE_REQUIRE lists that name."""
    if name in os.environ.get("POLYTAPE_REQUIRE", "").split(","):
        pytest.fail(reason)
    pytest.skip(reason)


def slow_if(slow, value):
    """Return a test parameter that is marked as slow if `slow` is true."""
    return pytest.param(value, marks=[pytest.mark.slow] if slow else [])


def open_engine(backend, **options):
    try:
        return pt.Engine(backend, **{"strict": True, "tune": "off", **options})
    except pt.DeviceError as error:
        require(backend, str(error))


def saved_spec(name):
    """Return a `DeviceSpec` from tests/data/specs, such as `h100-cuda`."""
    return DeviceSpec.from_json((ROOT / "tests/data/specs" / f"{name}.json").read_text())


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def close(found, expected, tolerance=1e-5):
    with pt.no_grad():
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance)


def python(*arguments, path=None, timeout=600, **options):
    environment = {**os.environ, **options.pop("env", {})}
    if path is not None:
        environment["PYTHONPATH"] = os.pathsep.join(
            [str(path), *filter(None, [os.getenv("PYTHONPATH")])]
        )
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=timeout, **options
    )


def install(folder, name, code):
    """Install a plugin into `folder` as pip would: a module and a dist-info folder."""
    (folder / f"plugin_{name}.py").write_text(textwrap.dedent(code))
    (info := folder / f"plugin_{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[polytape]\n{name} = plugin_{name}\n")


def install_stand_ins(folder):
    install(folder, "stand_ins", "from tests.stand_ins import POLYTAPE_API, polytape_backends")


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def trainer(*sizes, optimizer=optim.AdamW, **options):
    """Return a seeded MLP, its optimizer, and a training step that is not under `jit`."""
    pt.manual_seed(0)
    pairs = itertools.pairwise(sizes)
    model = nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU())][:-1])
    opt = optimizer(model.parameters(), **options)
    return model, opt, classifier_step(model, opt)


def classifier_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def batch(rows, features, classes, seed=0):
    return normal(rows, features, seed=seed), np.random.default_rng(seed).integers(
        classes, size=rows
    )
