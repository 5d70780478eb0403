"""Persistent kernels. Some GPUs use them by default, and llvmpipe does when it is told to."""

import numpy as np
import pytest

import polytape as pt
from polytape_models import GPT2, Cache, GPT2Config
from tests.support import LARGE_GPU, ROOT, close, normal, open_engine, python, require, trainer

PERSISTENT = LARGE_GPU | {"chain": 24}


def decoder(layers):
    model = GPT2(GPT2Config(vocab_size=32, n_positions=600, n_embd=64, n_head=4, n_layer=layers))
    cache = Cache(model, 600)
    return model, pt.jit(pt.no_grad()(lambda token: model(token, cache)))


def training():
    losses, counts = [], []
    for chain in (0, 24):
        with open_engine("webgpu", limits=PERSISTENT | {"chain": chain}):
            step, batch = pt.jit(trainer(6, 20, 3)[2]), (normal(9, 6), np.arange(9) % 3)
            losses.append([step(*batch).item() for _ in range(3)])
            counts.append(len(step.program(*batch).kernels))
    assert losses[0] == losses[1] and counts[1] < counts[0]


def decoding():
    with open_engine("webgpu", limits=PERSISTENT):
        model, step = decoder(4)
        found = [step(np.array([[token]])).numpy()[0, 0] for token in (3, 4, 5)]
        kernels = [k.source for k in step.program(np.array([[3]])).kernels if "ticket" in k.source]
        assert len(set(kernels)) < len(kernels), "each layer has a kernel of its own"
        with pt.Engine("reference") as host:
            close(found, model.to(host)(np.array([3, 4, 5])).detach(), 1e-4)


@pytest.mark.parametrize("work", ["training", "decoding"])
def test_a_persistent_kernel_gives_the_results_of_its_launches(work):
    """llvmpipe cuts a long wait short, so its workgroups must run one after another."""
    with open_engine("webgpu") as engine:
        if not (engine.limits.chain or "llvmpipe" in engine.device.name):
            require("webgpu", f"{engine.device.name} has no persistent kernels")
    code = f"from tests.compiler import test_persistent; test_persistent.{work}()"
    done = python("-c", code, path=ROOT, env={"LP_NUM_THREADS": "0"})
    assert done.returncode == 0, done.stderr
