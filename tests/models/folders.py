"""Small models with seeded weights, in folders as transformers writes them.

To regenerate the stored keys and results of transformers: python -m tests.models.folders
"""

import json
import zlib
from pathlib import Path

import numpy as np

import polytape as pt
from tests.pytorch import digest, store, stored
from tests.support import normal

GPT2 = {"model_type": "gpt2", "vocab_size": 300, "n_positions": 600, "n_embd": 16, "n_head": 2}
GPT2 |= {"n_layer": 2, "bos_token_id": 299, "eos_token_id": 299}
LLAMA = {"model_type": "llama", "vocab_size": 300, "hidden_size": 24, "intermediate_size": 40}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
RESNET = {"model_type": "resnet", "depths": [1, 2], "hidden_sizes": [8, 16], "embedding_size": 8}
RESNET |= {"id2label": {str(number): f"class {number}" for number in range(7)}}

LANGUAGES = {
    "gpt2": GPT2,
    "gpt2-options": GPT2
    | {"n_inner": 24, "activation_function": "gelu", "tie_word_embeddings": False}
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    | {"layer_norm_epsilon": 0.1},
    "llama": LLAMA | {"tie_word_embeddings": True, "rope_theta": 100},
    "llama3": LLAMA | {"rope_scaling": LLAMA3, "rope_theta": 50.0, "head_dim": 12},
    "llama-options": LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0}}
    | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1},
}
RESNETS = {"basic": RESNET | {"layer_type": "basic"}, "bottleneck": RESNET}
CONFIGS = LANGUAGES | RESNETS
TOKENS = np.random.default_rng(0).integers(300, size=(2, 19))
PICTURES = normal(2, 3, 33, 40)
_RESULTS = Path(__file__).with_name("transformers.py")


def by_transformers(name):
    return stored(_RESULTS)[name]


def seeded(shapes):
    weights = {}
    for key, shape in shapes.items():
        drawn = normal(*shape, seed=zlib.crc32(key.encode())) * np.float32(0.3)
        near_one = len(shape) == 1 and key.endswith(("weight", "running_var"))
        weights[key] = np.exp(drawn) if near_one else drawn
    return weights


def weights_of(name):
    return seeded(by_transformers(name)["shapes"])


def write(folder, name, weights=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    pt.save_safetensors(folder / "model.safetensors", weights or weights_of(name))
    return folder


def write_tokenizer(folder, **settings):
    """Write a tokenizer in which each byte is its own token, and token 299 is `<end>`."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + place): byte for place, byte in enumerate(others)}
    vocabulary |= {f"w{number}": number for number in range(256, 299)} | {"<end>": 299}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 299, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _result(name):
    import tempfile

    import torch
    import transformers

    kind = "CausalLM" if name in LANGUAGES else "ImageClassification"
    maker = getattr(transformers, f"AutoModelFor{kind}")
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = Path(temporary)
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name])))
        maker.from_config(config).save_pretrained(folder)
        saved = pt.load_safetensors(folder / "model.safetensors")
        shapes = {key: x.shape for key, x in sorted(saved.items()) if x.ndim}
        model = maker.from_pretrained(write(folder, name, seeded(shapes))).eval()
        logits = model(torch.tensor(TOKENS if name in LANGUAGES else PICTURES)).logits
    return {"logits": digest(logits), "shapes": shapes}


if __name__ == "__main__":
    store(_RESULTS, {name: _result(name) for name in CONFIGS})
