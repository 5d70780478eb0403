import json

import numpy as np
import pytest

import polytape as pt
import polytape_models as models
from tests.models.folders import write_tokenizer
from tests.models.generation_cases import CASES, PLAIN, Case, write_case
from tests.models.test_cli_and_images import polytape

pytestmark = pytest.mark.usefixtures("reference")
PROMPT = [*b"hi"]


def generator_of(folder, **settings):
    return models.Generator(models.load(write_case(folder, Case(settings, []))))


@pytest.mark.parametrize("name", CASES)
def test_a_folders_settings_give_the_tokens_of_transformers(name, tmp_path):
    generator = models.Generator(models.load(write_case(tmp_path, case := CASES[name])))
    assert list(generator.generate(case.prompt)) == case.tokens
    assert generator.ended == case.ended


def test_a_device_applies_biases_and_penalties(tmp_path, engine):
    case = CASES["sequence_bias"]
    model = models.load(write_case(tmp_path, case), device=engine)
    assert list(models.Generator(model).generate(case.prompt)) == case.tokens


def test_the_callers_settings_replace_the_folders(tmp_path):
    generator = generator_of(tmp_path, repetition_penalty=1.5, max_new_tokens=2)
    assert list(generator.generate(PROMPT, 10, repetition_penalty=None)) == PLAIN
    assert list(generator.generate(PROMPT, 10)) == CASES["repetition_penalty"].tokens
    assert list(generator.generate(PROMPT, 10, top_k=200, seed=0)) != PLAIN
    with pytest.raises(pt.ArgumentError, match="no generation setting 'temprature'"):
        generator.generate(PROMPT, temprature=0)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"do_sample": None}, {"temperature": 0.8}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "temperature": 3}, {"temperature": 3}),
        (
            {"do_sample": True, "top_k": 9, "top_p": 0.5},
            {"temperature": 1, "top_k": 9, "top_p": 0.5},
        ),
        ({"do_sample": True, "min_p": 1.0}, {"temperature": 0}),
    ],
)
def test_sampling_follows_the_folder(settings, options, tmp_path):
    expected = list(generator_of(tmp_path).generate(PROMPT, 30, seed=1, **options))
    assert list(generator_of(tmp_path, **settings).generate(PROMPT, 30, seed=1)) == expected


def test_min_p_keeps_the_tokens_that_are_near_the_likeliest(tmp_path):
    generator = generator_of(tmp_path, do_sample=True, top_k=0, min_p=0.3)
    drawn = {next(generator.generate(PROMPT, 1, seed=seed)) for seed in range(150)}
    logits = generator.logits.numpy()
    assert drawn == set(np.flatnonzero(np.exp(logits - logits.max()) >= 0.3))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"exponential_decay_length_penalty": [2, 1.5]},
        {"max_time": 5},
        {"token_healing": True},
        {"typical_p": 0.5, "do_sample": True},
    ],
)
def test_an_unsupported_setting_raises_until_it_is_turned_off(settings, tmp_path):
    generator, name = generator_of(tmp_path, **settings), next(iter(settings))
    with pytest.raises(models.ModelError, match=f"not implemented.* pass {name}=None"):
        generator.generate(PROMPT)
    assert len(list(generator.generate(PROMPT, **{name: None}))) == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 2}, "no room in the model's max_length of 2"),
        ({"repetition_penalty": 0}, "must be positive"),
        ({"bad_words_ids": [[300]]}, "lists of the model's 300 tokens"),
        ({"sequence_bias": [[5, 1.0]]}, "pairs of such a list and a number"),
        ({"suppress_tokens": ["a"]}, "must hold integers"),
        ({"suppress_tokens": [*range(300)]}, "rule out every token"),
        ({"stop_strings": [""]}, "not empty"),
        ({"stop_strings": 5}, "'stop_strings' must be a list"),
    ],
)
def test_an_invalid_setting_raises_a_clear_error(settings, message, tmp_path):
    with pytest.raises(pt.PolytapeError, match=message):
        next(generator_of(tmp_path, **settings).generate(PROMPT))


def test_the_cache_grows_as_a_text_nears_the_models_own_limit(folder, monkeypatch):
    capacities = []

    def recording_cache(model, capacity):
        capacities.append(capacity)
        return models.Cache(model, capacity)

    monkeypatch.setattr("polytape_models._generator.Cache", recording_cache)
    (path := folder("gpt2", eos_token_id=None)).joinpath("generation_config.json").write_text(
        '{"do_sample": false, "max_length": 100000, "no_repeat_ngram_size": 2}'
    )
    model, prompt = models.load(path), [*range(220)] * 2
    generator = models.Generator(model, capacity=285)
    tokens = generator.generate(prompt)
    assert capacities == [570]
    assert list(tokens) == list(models.Generator(model).generate(prompt, 161))
    assert generator.ended == "context"


def test_a_chat_also_ends_at_the_tokenizers_end_token(tmp_path):
    generator = generator_of(tmp_path, eos_token_id=1)
    template = "{{ messages[0].content }}"
    tokenizer = models.Tokenizer(write_tokenizer(tmp_path, chat_template=template, eos_token="T"))
    for prompt in (tokenizer.chat("hi"), tokenizer.chat("h") + [105], tokenizer.chat("ahi")[1:]):  # noqa: RUF005
        assert list(generator.generate(prompt)) == PLAIN[:2]
    assert list(generator.generate(tokenizer.encode("hi"))) == PLAIN[:4]
    assert list(generator.generate(tokenizer.chat("hi"), stop=())) == PLAIN
    report = json.loads(polytape("generate", tmp_path, "hi", "--chat", "--json").stdout)
    assert (report["tokens"], report["ended"]) == (PLAIN[:2], "stop-token")


def test_the_command_follows_and_replaces_the_folders_settings(tmp_path):
    write_case(tmp_path, Case({"num_beams": 2, "stop_strings": "&T"}, []))
    assert "--set num_beams=null" in polytape("generate", tmp_path, "hi").stderr
    done = polytape("generate", tmp_path, "hi", "--set", "num_beams=null", "--json")
    report = json.loads(done.stdout)
    assert (report["text"], report["ended"]) == ("d&T", "stop-string")
