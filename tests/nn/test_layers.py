"""Each layer against PyTorch's in float64: its state dict, results, gradients and buffers."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from tests.nn.layer_cases import LAYERS
from tests.pytorch import digest, makers, seed_weights, store, stored
from tests.support import close


def tensors_in(found):
    if isinstance(found, tuple):
        return [tensor for part in found for tensor in tensors_in(part)]
    return [] if found is None else [found]


def prepared(library, make, name, dtype):
    build, call = LAYERS[name]
    constant, leaf, leaves = makers(make, dtype)
    layer = seed_weights(build(library.nn).to(getattr(library, dtype)), constant)

    def results():
        found = tensors_in(call(layer, constant, leaf))
        sum((y * (y + 1)).sum() for y in found if y.requires_grad).backward()
        return [*found, *(x.grad for x in (*leaves, *layer.parameters())), *layer.buffers()]

    return layer, results


def layout(layer):
    return [[name, *tensor.shape] for name, tensor in layer.state_dict().items()]


def test_each_layer_has_a_case():
    containers = {"Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    classes = {name for name in nn.__all__ if name[0].isupper()}
    assert classes - LAYERS.keys() == {"Module", "Parameter", "QuantizedWeight", *containers}


@pytest.mark.parametrize("name", LAYERS)
def test_the_reference_gives_pytorchs_keys_and_results(reference, name):
    layer, results = prepared(pt, pt.asarray, name, "float64")
    keys, *digests = stored(__file__)[name]
    assert layout(layer) == keys
    for found, expected in zip(results(), digests, strict=True):
        close(digest(found), expected, 1e-6)


@pytest.mark.parametrize("name", ["GRU", "attention_masked", "cumulative", "conv_reflect"])
def test_a_compiled_call_matches_pytorch(engine, name):
    _, results = prepared(pt, pt.asarray, name, "float32")
    for found, expected in zip(pt.jit(results)(), stored(__file__)[name][1:], strict=True):
        close(digest(found), expected, 1e-4)


@pytest.mark.parametrize(
    ("make", "deviations"),
    [
        (lambda: nn.Linear(300, 200), {"weight": 1 / 30, "bias": 1 / 30}),
        (lambda: nn.Conv2d(24, 200, 5, groups=2), {"weight": 1 / 30, "bias": 1 / 30}),
        (lambda: nn.ConvTranspose1d(90, 100, 3), {"weight": 1 / 30}),
        (lambda: nn.LSTM(20, 300), {"weight_ih_l0": 1 / 30, "bias_hh_l0": 1 / 30}),
        (lambda: nn.Embedding(100, 100), {"weight": 1}),
        (
            lambda: nn.MultiheadAttention(300, 2, add_bias_kv=True),
            {
                "in_proj_weight": 600**-0.5,
                "bias_k": 300**-0.5,
                "in_proj_bias": 0,
                "out_proj.bias": 0,
            },
        ),
    ],
)
def test_initial_weights_have_pytorchs_distribution(reference, make, deviations):
    pt.manual_seed(0)
    weights = make().state_dict()
    for name, deviation in deviations.items():
        assert np.std(weights[name].numpy()) == pytest.approx(deviation, rel=0.1)


if __name__ == "__main__":
    import torch

    cases = {name: prepared(torch, torch.tensor, name, "float64") for name in LAYERS}
    store(__file__, {n: [layout(m), *map(digest, results())] for n, (m, results) in cases.items()})
