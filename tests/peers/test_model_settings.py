"""Compares how a folder's settings are applied with transformers, on small seeded models."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import polytape_models as models
from tests.models.folders import LLAMA3, TOKENS, write, write_tokenizer
from tests.models.generation_cases import CASES, write_case
from tests.support import close

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("name", CASES)
def test_the_stored_tokens_are_those_of_transformers(name, tmp_path):
    case, folder = CASES[name], write_case(tmp_path, CASES[name])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([case.prompt])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), tokenizer=tokenizer)
    tokens = found[0, len(case.prompt) :].tolist()
    ends = np.ravel(theirs.generation_config.eos_token_id)
    assert case.tokens == (tokens[:-1] if tokens[-1] in ends else tokens)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.5, "top_p": 0.6}, {"top_k": 0, "min_p": 0.3}]
)
def test_sampling_keeps_the_same_tokens_as_transformers(settings, tmp_path):
    folder = write_tokenizer(write(tmp_path, "llama3"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **settings}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (scores,) = theirs.generate(torch.tensor([[1, 2]]), **options).scores
    generator = models.Generator(models.load(folder))
    drawn = {next(generator.generate([1, 2], 1, seed=seed)) for seed in range(1000)}
    assert drawn == set(np.flatnonzero(scores.isfinite()))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"num_attention_heads": 4}),
        ("llama", {"rope_scaling": {}, "rope_parameters": LLAMA3}),
        ("llama3", {"original_max_position_embeddings": 8}),
        ("llama", {"sliding_window": 4}),
    ],
)
def test_other_spellings_give_the_same_logits(name, changes, tmp_path):
    folder = write(tmp_path, name, **changes)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(TOKENS))
    close(models.load(folder)(TOKENS), expected.logits.detach().numpy(), 1e-4)


@pytest.mark.parametrize("settings", [{"size": 32}, {"resample": 2}, {"size": 400}])
def test_images_are_preprocessed_as_in_transformers(settings, tmp_path):
    (write(tmp_path, "basic") / "preprocessor_config.json").write_text(json.dumps(settings))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype="u1"))
    theirs = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path)
    close(
        models.load(tmp_path).config.preprocessing(picture), theirs(picture).pixel_values[0], 0.01
    )
