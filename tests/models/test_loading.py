import functools
import json
import pickle
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors

import polytape as pt
import polytape_models as models
from tests.models.folders import LLAMA3, PICTURES, TOKENS, weights_of, write, write_tokenizer
from tests.support import close, normal, python

pytestmark = pytest.mark.usefixtures("reference")
NORM = "transformer.ln_f.weight"


def assert_rejected(path, message, **options):
    with pytest.raises(models.ModelError, match=message):
        models.load(path, **options)


def shard(path):
    weights = pt.load_safetensors(path / "model.safetensors")
    (path / "model.safetensors").unlink()
    weight_map = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(weights)}
    for file in set(weight_map.values()):
        pt.save_safetensors(
            path / file, {k: x for k, x in weights.items() if weight_map[k] == file}
        )
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return path


def test_shards_load_and_a_missing_one_is_named(folder):
    expected = models.load(folder("gpt2"))(TOKENS)
    close(models.load(path := shard(folder("gpt2")))(TOKENS), expected, 0)
    (path / "part-1.safetensors").unlink()
    assert_rejected(path, "lacks part-1.safetensors")


@pytest.mark.parametrize("file", ["../model.safetensors", "pytorch_model.bin"])
def test_an_index_names_only_safetensors_files_beside_it(file, folder):
    path = shard(folder("gpt2"))
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: file}}))
    assert_rejected(path, "which is not a safetensors file")


def test_the_original_gpt2_checkpoint_format_loads(folder):
    """They have no prefix, and hold the mask and a copy of the tied weight."""
    expected = models.load(folder("gpt2"))(TOKENS)
    old = {key.removeprefix("transformer."): x for key, x in weights_of("gpt2").items()}
    old |= {"h.0.attn.bias": np.tri(4, dtype=bool), "lm_head.weight": old["wte.weight"]}
    close(models.load(folder("gpt2", old))(TOKENS), expected, 0)
    assert_rejected(
        folder("gpt2", old | {"lm_head.weight": normal(300, 16)}), "the stored ones differ"
    )


def test_bfloat16_loads_in_a_fresh_process(folder):
    weights = {key: x.astype(pt.bfloat16) for key, x in weights_of("llama").items()}
    code = f"import polytape_models as m; print(m.load({str(folder('llama', weights))!r}).dtype)"
    assert python("-c", code).stdout == "float32\n"


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("pytorch_model.bin", "has no model.safetensors.* never loaded"),
        ("model.safetensors", "not a safetensors file"),
    ],
)
def test_no_pickle_is_loaded(file, message, folder, tmp_path):
    path = folder("gpt2")
    (path / "model.safetensors").unlink()
    (path / file).write_bytes(pickle.dumps(Bomb(tmp_path / "ran")))
    assert_rejected(path, message)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named_in_the_error(file, kept, folder):
    path = folder("gpt2") / file
    path.write_bytes(path.read_bytes()[:kept])
    assert_rejected(path.parent, f"{file} is truncated")


def test_a_git_lfs_pointer_is_recognized(folder):
    path = folder("gpt2")
    (path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_rejected(path, "run git lfs pull")


def test_mismatched_weights_are_named_in_the_error(folder):
    weights = weights_of("gpt2")
    assert_rejected(folder("gpt2", n_layer=3), "missing: h.2.ln_1.weight, .* and 8 more")
    assert_rejected(folder("gpt2", n_layer=1), "not expected: transformer.h.1")
    assert_rejected(
        folder("gpt2", n_inner=32), r"c_fc.weight is F32 \(16, 64\), not floats of \(16, 32\)"
    )
    assert_rejected(folder("gpt2", weights | {NORM: np.ones(16, np.int8)}), "ln_f.weight is I8")
    assert_rejected(folder("gpt2", weights | {"ln_f.weight": weights[NORM]}), "ln_f.weight twice")
    huge = weights | {NORM: weights[NORM] * 1e6}
    assert_rejected(folder("gpt2", huge), "ln_f.weight has a weight that float16", dtype="float16")
    huge = weights | {NORM: np.full(16, 1e300)}
    assert_rejected(folder("gpt2", huge), "float32 cannot hold: use float64")


def test_an_adapter_is_rejected_and_not_ignored(folder):
    (path := folder("gpt2") / "adapter_config.json").write_text("{}")
    assert_rejected(path.parent, "adapters are not implemented")


@pytest.mark.parametrize(
    ("name", "changes", "usual"),
    [
        ("gpt2", {"num_attention_heads": 4}, {"n_head": 4}),
        ("llama", {"rope_scaling": {}, "rope_parameters": LLAMA3}, {"rope_scaling": LLAMA3}),
        (
            "llama3",
            {"original_max_position_embeddings": 8},
            {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8}},
        ),
    ],
)
def test_other_spellings_of_a_setting_are_followed(name, changes, usual, folder):
    assert models.load(folder(name, **changes)).config == models.load(folder(name, **usual)).config


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "gpt2",
            {"model_type": "bert"},
            "unknown architecture 'bert'. Polytape supports gpt2, llama",
        ),
        ("gpt2", {"model_type": None}, "names no architecture"),
        ("gpt2", {"model_type": None, "architecture": "resnet50d"}, "architecture 'resnet50d'"),
        ("gpt2", {"n_head": 5}, "config.json: n_embd=16 is not divisible by n_head=5"),
        ("gpt2", {"n_layer": "2"}, "'n_layer' must be a positive integer"),
        ("gpt2", {"activation_function": "swish"}, "activation 'swish'"),
        ("gpt2", {"quantization_config": {}}, "another library's quantized format"),
        ("llama", {"hidden_size": None}, "lacks 'hidden_size'"),
        ("llama", {"hidden_act": "gelu"}, "'hidden_act' is \"gelu\""),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "'type' is \"yarn\""),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (
            "gpt2",
            {"model_type": None, "architecture": "resnet18", "model_args": {"aa_layer": "blur"}},
            "does not support aa_layer",
        ),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("basic", {"downsample_in_first_stage": True}, "downsample_in_first_stage"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(name, changes, message, folder):
    assert_rejected(folder(name, **changes), message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"n_layer": 10**9}, "at most 1024 layers"),
        ("gpt2", {"n_embd": 2**30}, "describes at least"),
        ("gpt2", {"n_inner": 2**30}, "describes at least"),
        ("gpt2", {"n_positions": 10**30}, "'n_positions' must be a positive integer below"),
        ("gpt2", {"layer_norm_epsilon": 10**400}, "must be a number"),
        ("llama", {"num_hidden_layers": 10**9}, "at most 1024 layers"),
        ("llama", {"vocab_size": 2**30}, "describes at least"),
        ("llama3", {"head_dim": 2**30}, "a head can have at most"),
        ("basic", {"depths": [1, 10**9]}, "at most 1024 layers"),
        ("basic", {"embedding_size": 2**30}, "describes at least"),
        ("bottleneck", {"hidden_sizes": [2**30, 16]}, "describes at least"),
        ("bottleneck", {"hidden_sizes": [2, 16]}, "leave a bottleneck with no channels"),
    ],
)
def test_a_config_far_larger_than_the_files_is_rejected_before_building(
    name, changes, message, folder
):
    assert_rejected(folder(name, **changes), message)


@pytest.mark.parametrize("text", ["[" * 100_000, '{"n": ' + "1" * 5000 + "}"], ids=["deep", "long"])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
def test_json_beyond_pythons_limits_raises_a_model_error(file, text, folder):
    (path := shard(folder("gpt2")) / file).write_text(text)
    assert_rejected(path.parent, f"{file} is truncated or damaged")


def test_a_header_is_not_read_again_for_each_tensor(folder, monkeypatch):
    opened, open_file = [], safetensors.safe_open

    def counted(path, **options):
        opened.append(path)
        return open_file(path, **options)

    path = folder("gpt2")
    monkeypatch.setattr(safetensors, "safe_open", counted)
    models.load(path)
    assert len(opened) == 2


def test_preprocessing_settings_cannot_request_a_huge_image(folder):
    (path := folder("basic") / "preprocessor_config.json").write_text('{"crop_pct": 1e-320}')
    assert_rejected(path.parent, "size / crop must be from 1 to 4096")
    path.write_text('{"resample": 2.0}')
    assert models.load(path.parent).config.preprocessing.interpolation == "bilinear"


def test_a_relative_path_with_accents_survives_a_chdir(tmp_path, monkeypatch):
    write_tokenizer(path := write(tmp_path / "mon modèle", "gpt2"))
    monkeypatch.chdir(tmp_path)
    tokenizer, model = models.Tokenizer("mon modèle"), models.load("mon modèle")
    monkeypatch.chdir(path)
    assert tokenizer.encode("") == [299] == list(model.stop_tokens)
    with pytest.raises(pt.IndexingError, match="no tokenizer has the token"):
        tokenizer.decode([2**40])


def test_inputs_can_have_any_memory_layout(folder):
    language, resnet = models.load(folder("gpt2")), models.load(folder("basic"))
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    calls = (language, TOKENS), (resnet, PICTURES), (models.Preprocessing(size=8), pixels)
    for function, x in calls:
        for given in (
            np.asfortranarray(x),
            np.stack([x, x], -1)[..., 0],
            x.astype(x.dtype.newbyteorder(">")),
            np.broadcast_to(x, x.shape),  # Read-only.
            *([] if x is pixels else [x.tolist()]),
        ):
            close(function(given), function(x), 0)
    generate = functools.partial(models.Generator(language).generate, TOKENS[0], temperature=0)
    first = next(generate())
    assert list(generate(np.array(1))) == [first] and not list(generate(stop=np.array(first)))


def test_a_path_that_is_not_a_model_folder_is_rejected(folder, tmp_path):
    assert_rejected(tmp_path / "nothing", "there is no folder")
    assert_rejected("./nothing", "there is no folder")
    assert_rejected(tmp_path, "has no config.json")
    assert_rejected(folder("gpt2") / "model.safetensors", "is a file: give the folder")


def test_a_name_fetches_no_weights_of_an_unknown_architecture(folder, monkeypatch):
    asked, path = [], folder("gpt2")

    def download(name, *, allow_patterns, **options):
        if name != "someone/small":
            raise OSError("404 Not Found")
        asked.extend(allow_patterns)
        return path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert models.load("someone/small").stop_tokens == (299,)
    assert all(file.endswith((".json", ".safetensors")) for file in asked)
    asked.clear()
    folder("gpt2", model_type="bert")
    assert_rejected("someone/small", "unknown architecture")
    assert "model.safetensors" not in asked
    assert_rejected("someone/else", "cannot be fetched from Hugging Face: 404")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(pt.PluginError, match="Install the models extra"):
        models.load("someone/small")


def test_a_device_can_be_given_by_its_name(folder, reference):
    with models.load(folder("gpt2"), device="cpu").device as engine:
        assert engine is not reference and engine.device == reference.device


def test_the_device_never_holds_unquantized_weights(folder):
    weights = weights_of("gpt2") | {"transformer.wte.weight": normal(20000, 16)}
    with pt.Engine("reference") as engine:
        model = models.load(folder("gpt2", weights, vocab_size=20000), quantize="int8")
        assert model.device is engine and engine.memory().peak_bytes < 0.35 * 20000 * 16 * 4
