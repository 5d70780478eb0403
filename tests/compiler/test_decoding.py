"""A decoder's launch count does not depend on its batch or its cache size. No driver is needed."""

import functools

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape.plugin import plan
from polytape_models import GPT2, Cache, GPT2Config, Llama, LlamaConfig
from tests.compiler.support import planned
from tests.support import saved_spec, slow_if

MODELS = {
    "gpt2": lambda layers: (GPT2, GPT2Config(vocab_size=512, n_positions=4096, n_layer=layers)),
    "llama": lambda layers: (
        Llama,
        LlamaConfig(
            vocab_size=512,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=layers,
            num_attention_heads=9,
            num_key_value_heads=3,
            max_position_embeddings=4096,
        ),
    ),
}


@functools.cache
def launches(name, spec, batch=1, capacity=1024, layers=3):
    """Three layers are the fewest for which persistent kernels are cut at each layer."""
    with pt.Engine("reference"):
        model = nn.utils.skip_init(*MODELS[name](layers))
        model.load_state_dict(
            {k: np.zeros(x.shape, x.dtype) for k, x in model.state_dict().items()}
        )
        model.to(pt.float16).requires_grad_(False)
        cache = Cache(model, capacity, batch)
        tape = pt.jit(lambda tokens: model(tokens, cache)).tape(np.zeros((batch, 1), int))
    return len(plan(tape, saved_spec(spec), strict=True).dispatches)


@pytest.mark.parametrize("name", MODELS)
def test_a_layer_takes_five_launches(name):
    assert launches(name, "h100-cuda") - launches(name, "h100-cuda", layers=2) == 5


@pytest.mark.parametrize(
    "spec", [slow_if(x != "cuda", f"h100-{x}") for x in ("cuda", "opencl", "webgpu")]
)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("batch", "capacity"), [(1, 1000), (1, 4096), (2, 1024), (3, 1000), (5, 4096), (8, 1000)]
)
def test_a_larger_batch_or_another_cache_takes_no_more_launches(name, spec, batch, capacity):
    assert launches(name, spec, batch, capacity) <= launches(name, spec)


@pytest.mark.parametrize("spec", ["h100-cuda", "h100-opencl", "h100-webgpu", "webgpu-default"])
@pytest.mark.parametrize("batch", range(1, 9))
def test_layer_norm_and_linear_are_one_kernel(spec, batch):
    def layer(x, gain, weight, bias):
        return F.linear(F.layer_norm(x, 768, gain, gain), weight, bias)

    shapes = (batch, 768), (768,), (2304, 768), (2304,)
    (launch,) = planned(layer, *(np.zeros(x, np.float32) for x in shapes), spec=spec).dispatches
    assert len(launch.summary.parts) == 1


@pytest.mark.parametrize(
    ("inputs", "outputs", "template"),
    [(768, 3072, "matvec"), (3072, 768, "matvec"), (2048, 512, "skinny"), (8192, 512, "skinny")],
)
def test_one_vector_of_int4_weights_takes_the_matrix_unit_only_where_it_gains(
    reference, inputs, outputs, template
):
    layer = nn.quantize(nn.Sequential(nn.Linear(inputs, outputs)), "int4").to(pt.float16)
    (launch,) = planned(layer, np.zeros((1, inputs), np.float16)).dispatches
    assert launch.summary.parts[0].startswith(f"matmul: {template}")
