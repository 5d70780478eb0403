import numpy as np
import pytest

import polytape as pt
import polytape_models as models
from polytape import nn
from polytape.nn import functional as F
from tests.models.folders import CONFIGS, LANGUAGES, PICTURES, TOKENS, by_transformers
from tests.pytorch import digest
from tests.support import close, open_engine


def inputs(name):
    return TOKENS if name in LANGUAGES else PICTURES


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_those_of_transformers(name, folder, reference):
    close(digest(models.load(folder(name))(inputs(name))), by_transformers(name)["logits"], 2e-5)


def test_a_resnet_on_a_device(folder, engines, backend):
    model = models.load(folder("basic"), device=engines(backend))
    close(digest(pt.jit(model)(PICTURES)), by_transformers("basic")["logits"], 2e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral"])
def test_a_kv_cache_gives_the_logits_of_a_full_forward_pass(name, folder, reference):
    model = models.load(folder(name))
    cache, step = models.Cache(model, 24, batch=2), pt.jit(model)
    parts = [step(part, cache) for part in np.split(TOKENS, [7, 8, 9, 16], axis=1)]
    close(pt.concat(parts, axis=1), model(TOKENS))
    cache.position.assign(8)
    close(model(TOKENS[:, 8:11], cache, only=-1), model(TOKENS)[:, 10])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_token_beyond_a_cache_is_an_error(name, folder, engine):
    model = models.load(folder(name))
    cache = models.Cache(model, 3)
    step = pt.jit(lambda token: model(token, cache).argmax(axis=-1))
    for position in range(3):
        step(TOKENS[0, position : position + 1]).item()
    with pytest.raises(pt.IndexingError):
        step(TOKENS[0, 3:4]).item()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_negative_position_is_an_error(name, folder, engine):
    model = models.load(folder(name))
    cache = models.Cache(model, 3)
    step = pt.jit(lambda token: model(token, cache).argmax(axis=-1))
    for position in (-1, -3, -(2**31)):
        cache.position.assign(position)
        with pytest.raises(pt.IndexingError):
            step(TOKENS[0, :1]).item()


def test_a_decode_step_resumes_from_its_tape(folder, reference):
    model = models.load(folder("gpt2"), quantize="int8")
    cache = models.Cache(model, 16)
    model(TOKENS[0, :5], cache)
    tape = pt.jit(lambda token: model(token, cache)).tape(TOKENS[0, :1])
    with open_engine("reference") as other:
        step = other.compile(tape.to_bytes())
        found = [step(TOKENS[0, i : i + 1]).numpy()[0] for i in (5, 6)]
    close(found, model(TOKENS[0])[5:7])


@pytest.mark.parametrize("name", ["gpt2", "llama3", "bottleneck"])
def test_quantizing_while_loading_equals_quantizing_afterwards(name, folder, reference):
    early = models.load(folder(name), quantize="int4", group=8)
    late = nn.quantize(models.load(folder(name)), "int4", group=8)
    assert early.state_dict().keys() == late.state_dict().keys()
    close(early(inputs(name)), late(inputs(name)), 0)


@pytest.mark.parametrize("name", ["gpt2", "llama", "basic"])
@pytest.mark.parametrize(("dtype", "format"), [("float16", None), (pt.bfloat16, "int8")])
def test_a_model_computes_in_the_dtype_asked_for(name, dtype, format, folder, reference):
    expected = models.load(folder(name), quantize=format)(inputs(name)).numpy()
    found = models.load(folder(name), dtype=dtype, quantize=format)(inputs(name))
    assert found.dtype == dtype
    assert (found.numpy().astype(float) - expected).std() < 8 * pt.finfo(
        found.dtype
    ).eps * expected.std()


def test_a_loaded_model_is_frozen_until_requires_grad_is_set(folder, reference):
    model = models.load(folder("llama"))
    assert not model.training and not model(TOKENS).requires_grad
    F.cross_entropy(model.requires_grad_()(TOKENS[0])[:-1], TOKENS[0, 1:]).backward()
    assert all(abs(x.grad).max() > 0 for x in model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([0] * 65), "input of 65 tokens exceeds this model's context of 64"),
        (lambda model: models.Cache(model, 65), "cache of 65 tokens exceeds"),
        (lambda model: model([1, 300]), "token 300 is outside this model's vocabulary of 300"),
        (lambda model: model("text"), "integers from a Tokenizer"),
        (lambda model: model([]), r"not \(0,\)"),
        (lambda model: model([[1], [1, 2]]), "the same length"),
        (lambda model: model(TOKENS, models.Cache(model, 32)), r"it holds \(1, 32\)"),
    ],
)
def test_invalid_tokens_raise_a_clear_error(call, message, folder, reference):
    with pytest.raises(pt.PolytapeError, match=message):
        call(models.load(folder("llama")))
