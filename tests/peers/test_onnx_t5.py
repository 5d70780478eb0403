"""Decodes with exports of flan-t5-small, which it downloads."""

import numpy as np
import pytest
import torch
import transformers
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

import polytape_onnx

NAME, TOKENS = "google/flan-t5-small", 30
PROMPTS = [
    "Translate to German: The weather is fine today, so we will walk along the river to the old "
    "bridge, eat lunch in the village, and take the last train home in the evening.",
    "Write a long story about a dog.",
]
pytestmark = pytest.mark.filterwarnings("ignore")  # Warnings from the exporter.


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder = model.encoder

    def forward(self, tokens):
        return self.encoder(tokens).last_hidden_state


class Decoder(torch.nn.Module):
    """Takes any number of new tokens, and the keys and values of those before them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, encoded, past):
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        for layer, (keys, values) in enumerate(past.unbind()):
            cache.self_attention_cache.update(keys, values, layer)
        found = self.model(
            decoder_input_ids=tokens, encoder_outputs=(encoded,), past_key_values=cache
        )
        layers = cache.self_attention_cache.layers
        return found.logits[:, -1], torch.stack([torch.stack([x.keys, x.values]) for x in layers])


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    model, folder = (
        transformers.T5ForConditionalGeneration.from_pretrained(
            NAME, attn_implementation="eager"
        ).eval(),
        tmp_path_factory.mktemp("t5"),
    )
    tokens, config = torch.ones((1, 7), dtype=torch.int64), model.config
    past = torch.zeros(config.num_decoder_layers, 2, 1, config.num_heads, 5, config.d_kv)
    torch.onnx.export(
        Encoder(model).eval(), (tokens,), folder / "encoder.onnx", dynamic_shapes=({1: "source"},)
    )
    torch.onnx.export(
        Decoder(model).eval(),
        (tokens[:, :3].clone(), torch.zeros(1, 7, config.d_model), past),
        folder / "decoder.onnx",
        dynamic_shapes=({1: "new"}, {1: "source"}, {4: "past"}),
    )
    return model, folder, past.numpy()[:, :, :, :, :0]


@pytest.mark.parametrize("uses_cache", [True, False])
def test_the_downloaded_flan_t5_decodes_with_three_compilations(
    engine, t5, uses_cache, record_property
):
    model, folder, nothing = t5
    tokenizer, before = transformers.AutoTokenizer.from_pretrained(NAME), engine.compilations
    encoder, decoder = (polytape_onnx.load(folder / f"{x}.onnx") for x in ("encoder", "decoder"))
    for prompt in PROMPTS:
        source = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(
            source, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
        )
        (encoded,) = encoder(tokens=source.numpy()).values()
        tokens, past = [model.config.decoder_start_token_id], nothing
        for _ in range(TOKENS):
            given = np.array([tokens[past.shape[4] :]])
            logits, present = decoder(tokens=given, encoded=encoded, past=past).values()
            scores, past = logits.numpy()[0].copy(), present if uses_cache else nothing
            scores[model.config.eos_token_id] = -np.inf
            tokens.append(int(scores.argmax()))
        assert tokens == expected[0].tolist()
    record_property("compilations", engine.compilations - before)
    assert engine.compilations - before <= 3
