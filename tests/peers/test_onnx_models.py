"""Compares whole models with onnxruntime. `-k "not downloaded"` skips the one that downloads."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import polytape as pt
import polytape_onnx

TOLERANCE = 1e-3
pytestmark = pytest.mark.filterwarnings("ignore")  # Warnings from the exporters.


def images(batch):
    return {"pixel_values": np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), "f")}


def tokens(batch, length):
    """The rows after the first end in padding."""
    rng = np.random.default_rng(length)
    lengths = np.array([length, *rng.integers(1, length, batch - 1)])
    return {
        "input_ids": rng.integers(30522, size=(batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": rng.integers(2, size=(batch, length)),
    }


def resnet():
    """ResNet-50, whose batch norms have seen a batch, so that its values stay near 1."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(images(4)["pixel_values"]))
    return model


def vit():
    """ViT-Ti/16."""
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    return transformers.ViTModel(transformers.ViTConfig(**sizes))


def bert():
    """BERT-Small."""
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=4, **sizes))


# The first inputs are those that the model is exported with.
MODELS = {
    "resnet": (resnet, [images(2), images(1)]),
    "vit": (vit, [images(2), images(1)]),
    "bert": (bert, [tokens(2, 16), tokens(3, 41)]),
}
EXPORTS = {
    "default": {},
    "opset23": {"opset_version": 23},
    "torchscript": {"dynamo": False, "opset_version": 14},
}


class Plain(torch.nn.Module):
    """A model that takes its inputs by position and gives a tuple."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return tuple(self.model(**dict(zip(self.names, inputs, strict=True))).values())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, how):
        torch.manual_seed(0)
        make, (example, *_) = MODELS[name]
        path, options = tmp_path_factory.mktemp(name) / f"{name}.onnx", dict(EXPORTS[how])
        axes = {0: "batch", 1: "length"} if name == "bert" else {0: "batch"}
        if how == "torchscript":
            options["dynamic_axes"] = dict.fromkeys(example, axes)
        else:
            options["dynamic_shapes"] = {"inputs": (axes,) * len(example)}
        model, inputs = Plain(make(), list(example)).eval(), map(torch.from_numpy, example.values())
        torch.onnx.export(model, tuple(inputs), path, input_names=list(example), **options)
        return path

    return export


def largest_error(path, calls, engine):
    """Return the largest error over these calls, and a replay of the last from a saved tape."""
    session, model = onnxruntime.InferenceSession(path), polytape_onnx.load(path, device=engine)
    names, errors = [output.name for output in session.get_outputs()], []
    results = [(feeds, model(feeds)) for feeds in calls]
    tape = pt.Tape.from_bytes(model.tape(calls[-1]).to_bytes())
    results.append((calls[-1], engine.run(tape, *map(calls[-1].get, tape.arguments))))
    for feeds, found in results:
        assert list(found) == names
        for ours, theirs in zip(found.values(), session.run(None, feeds), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and theirs.std() > 0.1
            errors.append(abs(ours.numpy() - theirs).max())
    return float(np.max(errors))


@pytest.mark.parametrize("how", ["opset23", "torchscript"])
@pytest.mark.parametrize("name", MODELS)
def test_another_form_of_export_matches_on_the_reference(name, how, reference, exported):
    assert largest_error(exported(name, how), MODELS[name][1], reference) <= TOLERANCE


# Opset 23 has an op for attention, which has kernels of its own.
@pytest.mark.parametrize(
    ("name", "how"), [*((name, "default") for name in MODELS), ("bert", "opset23")]
)
def test_an_export_matches_onnxruntime(name, how, engine, exported, record_property):
    error = largest_error(exported(name, how), MODELS[name][1], engine)
    record_property("error", error)
    assert error <= TOLERANCE


def test_the_downloaded_minilm_matches_onnxruntime(engine, record_property):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    error = largest_error(path, [tokens(1, 9), tokens(3, 64)], engine)
    record_property("error", error)
    assert error <= TOLERANCE
