"""Compares whole models with PyTorch. The tests with random weights need no network."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image

import polytape as pt
import polytape_models as models
from tests.support import BACKENDS, ROOT, normal, open_engine, python

LANGUAGES = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
RESNET = "timm/resnet18.a1_in1k"
PROMPT = "The quickest way to learn a new language is"
PHOTO = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)  # 512 by 600.
FULL_SIZE = {
    "gpt2": {"model_type": "gpt2"},
    "smollm2": {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
    | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
    | {"rms_norm_eps": 1e-5, "rope_theta": 100000.0},
}


@pytest.fixture(params=BACKENDS)
def device(request):
    """An engine with the default options, so a GPU autotunes its kernels."""
    with open_engine(request.param, tune=None) as engine:
        yield engine


def continuation(model, prompt):
    """Return 32 greedy tokens, and the logits of each."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(torch.tensor([prompt]), max_new_tokens=32, **options)
    return found.sequences[0, len(prompt) :].tolist(), torch.cat(found.logits).numpy()


def check_continuation(model, prompt, expected, engine):
    count = 4 if (engine.device.backend, engine.device.kind) == ("webgpu", "software") else 32
    generator = models.Generator(models.load(model))
    tokens = generator.generate(prompt, count, temperature=0, stop=())
    found, logits = zip(*((token, generator.logits.numpy()) for token in tokens), strict=True)
    error = np.abs(np.array(logits) - expected[1][:count]).max()
    print(f"{engine.device.id}: {len(set(found))} distinct of {count} tokens, error {error:.1e}")
    assert list(found) == expected[0][:count] and error <= 2e-3


@functools.cache
def real_continuation(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(PROMPT)
    return prompt, continuation(name, prompt)


@pytest.mark.parametrize("name", LANGUAGES)
def test_real_weights_give_the_tokens_of_transformers(name, device):
    prompt, expected = real_continuation(LANGUAGES[name])
    assert models.Tokenizer(LANGUAGES[name]).encode(PROMPT) == prompt
    check_continuation(LANGUAGES[name], prompt, expected, device)


def test_the_real_chat_template_gives_the_tokens_of_transformers():
    messages = [{"role": role, "content": "Ça va? 🙂"} for role in ("user", "assistant", "user")]
    theirs = transformers.AutoTokenizer.from_pretrained(LANGUAGES["smollm2"])
    text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert models.Tokenizer(LANGUAGES["smollm2"]).chat(messages) == theirs.encode(text)


@pytest.fixture(scope="module", params=FULL_SIZE)
def random_model(request, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**FULL_SIZE[request.param], initializer_range=0.04)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=21).tolist()
    return folder, prompt, continuation(folder, prompt)


def test_random_weights_give_the_tokens_of_transformers(random_model, device):
    check_continuation(*random_model, device)


@pytest.mark.parametrize(("format", "dtype"), [("fp8", "float32"), ("int4", "float16")])
def test_random_quantized_weights_give_the_references_logits(
    format, dtype, random_model, backend, caplog
):
    (folder, prompt, _), logits = random_model, []
    with open_engine(backend, tune=None):
        generator = models.Generator(models.load(folder, dtype=dtype, quantize=format))
        for token in generator.generate(prompt, 3, top_k=40, seed=0, stop=()):
            prompt = [*prompt, token]
            logits.append(generator.logits.numpy())
    with pt.Engine("reference"):
        expected = models.load(folder, quantize=format)(prompt[:-1], only=slice(-3, None)).numpy()
    allowed = 2e-3 if dtype == "float32" else 8 * np.finfo(dtype).eps * np.abs(expected).max()
    assert np.abs(logits - expected).max() <= allowed
    assert not [record for record in caplog.records if record.name == "polytape"]


def resnet18(arrays, pictures):
    """ResNet-18 in PyTorch's functional API, on the keys that torchvision and timm share."""
    weights, f = {key: torch.tensor(x) for key, x in arrays.items()}, torch.nn.functional

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = [weights[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")]
        return f.batch_norm(f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *parts)

    x = f.max_pool2d(layer(torch.tensor(pictures), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}." for stage in (1, 2, 3, 4) for number in (0, 1)):
        halves = f"{block}downsample.0.weight" in weights
        y = layer(x, f"{block}conv1", f"{block}bn1", 1 + halves).relu()
        x = layer(x, f"{block}downsample.0", f"{block}downsample.1", 2) if halves else x
        x = (x + layer(y, f"{block}conv2", f"{block}bn2")).relu()
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_real_weights_give_pytorchs_top_five(device):
    scaled = np.asarray(Image.open(PHOTO).resize((235, 275), Image.Resampling.BICUBIC))
    square = (scaled[26:250, 6:230] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    weights = pt.load_safetensors(hf_hub_download(RESNET, "model.safetensors"))
    best = resnet18(weights, np.float32([square.transpose(2, 0, 1)]))[0].softmax(0).topk(5)
    found = models.Classifier(models.load(RESNET))(PHOTO)
    assert [x.number for x in found] == best.indices.tolist()
    np.testing.assert_allclose([x.probability for x in found], best.values, atol=1e-3)


def test_random_weights_give_pytorchs_classes(device, tmp_path):
    weights = {}
    with pt.Engine("reference"):
        shapes = pt.nn.utils.skip_init(models.ResNet, models.ResNetConfig()).state_dict()
    for seed, (key, x) in enumerate(shapes.items()):
        drawn = normal(*x.shape, seed=seed) * (x.size / x.shape[0] / 2) ** -0.5 if x.ndim else 0
        scales = key.endswith(("weight", "running_var"))
        weights[key] = np.float32(drawn if x.ndim > 1 else np.exp(drawn / 9) - (not scales))
    pt.save_safetensors(tmp_path / "model.safetensors", weights)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    pictures = normal(2, 3, 224, 224)
    found, expected = pt.jit(models.load(tmp_path))(pictures).numpy(), resnet18(weights, pictures)
    error = np.abs(found - expected.numpy()).max()
    print(f"{device.device.id}: error {error:.1e}, of logits up to {np.abs(found).max():.0f}")
    assert np.argsort(-found)[:, :5].tolist() == expected.topk(5).indices.tolist()
    assert error <= 2e-3


def test_the_guides_example_with_real_weights_runs(tmp_path):
    shutil.copy(PHOTO, tmp_path / "photo.jpg")
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0 and "bow tie" in done.stdout, done.stderr
