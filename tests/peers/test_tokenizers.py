"""Compares tokenizers with transformers, for real models and for random settings."""

import random

import pytest
import transformers

import polytape_models as models
from tests.models.vocabularies import (
    BYTE_LEVEL,
    FLAGS,
    SENTENCEPIECE,
    TOKEN_CASES,
    WORD_PIECES,
    write_files,
)

REAL = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Xenova/all-MiniLM-L6-v2",
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "google-t5/t5-small",
]
ADDED = "<a>", "<b>", "ab", "<s>", "</s>", "<|endoftext|>"
PIECES = *ADDED, *"abA1.é' ", "  ", " a", " .", "11", "e\u0301", " ' s"
KINDS = [
    (BYTE_LEVEL, ("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"), ("gpt2", "qwen2")),
    (SENTENCEPIECE, ("LlamaTokenizer", "LlamaTokenizerFast"), ("mistral",)),
    (WORD_PIECES, ("BertTokenizer",), ("bert",)),
]
SWITCHES = (
    *("add_prefix_space", "legacy", "add_bos_token", "add_eos_token", "split_special_tokens"),
    *("do_lower_case", "strip_accents", "clean_up_tokenization_spaces"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}{{ tool_token }}"


def check_texts(ours, theirs, texts):
    for text in texts:
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens or not tokens, text
        decoded = theirs.decode(tokens, skip_special_tokens=True)
        assert ours.decode(tokens) == decoded == "".join(ours.stream(tokens)), text


def drawn_texts(rng, pieces):
    return ["".join(rng.choices(pieces, k=rng.randint(1, 8))) for _ in range(30)]


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    pieces = *PIECES, *theirs.all_special_tokens[:7], "Don't", " 2024", "\n", "日本", "🙂", " ?"
    texts = [*drawn_texts(random.Random(0), pieces), "word " * 600]
    check_texts(models.Tokenizer(name), theirs, texts)


@pytest.mark.parametrize("name", TOKEN_CASES)
def test_the_stored_tokens_are_those_of_transformers(name, tmp_path):
    stored, files, text, tokens, decoded = TOKEN_CASES[name]
    theirs = transformers.AutoTokenizer.from_pretrained(write_files(tmp_path, stored, **files))
    assert (theirs.encode(text), theirs.decode(tokens, skip_special_tokens=True)) == (
        tokens,
        decoded,
    )


def drawn_folder(folder, rng):
    def some(values):
        return {key: x for key, x in values.items() if rng.random() < 0.4}

    def token(content):
        return {"content": content} | {flag: rng.random() < 0.3 for flag in FLAGS}

    def added():
        chosen = rng.sample(ADDED[:3], rng.randint(0, 3))
        return [token(content) | {"special": rng.random() < 0.5} for content in chosen]

    def special(**tag):
        names = "bos_token", "eos_token", "pad_token"
        chosen = {name: rng.choice(ADDED) for name in names}
        return {name: rng.choice([x, token(x) | tag]) for name, x in chosen.items()}

    stored, classes, types = rng.choice(KINDS)
    size = len(stored["model"]["vocab"])
    more = [x | {"id": size + number} for number, x in enumerate(added())]
    stored = stored | {"added_tokens": stored.get("added_tokens", []) + more}
    extra = rng.sample(ADDED, 2)
    settings = {name: rng.random() < 0.5 for name in SWITCHES} | special(__type="AddedToken")
    settings |= {
        "added_tokens_decoder": {str(size + number): x for number, x in enumerate(added())},
        "tool_token": rng.choice(ADDED),
        rng.choice(["additional_special_tokens", "extra_special_tokens"]): extra,
    }
    settings = some(settings) | {"chat_template": TEMPLATE}
    if name := rng.choice([*classes, "PreTrainedTokenizerFast", None]):
        settings["tokenizer_class"] = name
    older = {
        "special_tokens_map": some(special() | {"additional_special_tokens": rng.sample(ADDED, 1)}),
        "added_tokens": {rng.choice(ADDED[:3]): size + rng.randint(0, 3)},
    }
    config = {"model_type": rng.choice([*types, "llama"])}
    return write_files(folder, stored, tokenizer_config=settings, config=config, **some(older))


@pytest.mark.parametrize("seed", range(400))
def test_drawn_settings(seed, tmp_path):
    rng = random.Random(seed)
    folder = drawn_folder(tmp_path, rng)
    ours, theirs = models.Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    check_texts(ours, theirs, drawn_texts(rng, PIECES))
    chat = [{"role": "user", "content": "a b"}]
    assert ours.chat(chat) == theirs.apply_chat_template(chat, return_dict=False)
    assert list(ours.chat(chat).stop_tokens) == [x for x in [theirs.eos_token_id] if x is not None]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "é"}], "reasoning": "Hm."}


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"continue_final_message": True, "chat_template": "{{ messages[-1].content | trim }}."},
        {"tools": [{"b": "<", "a": 1}]},
        {"chat_template": "tool_use", "documents": [{"text": "x"}]},
        {"chat_template": "{{ messages | tojson(false, 2) }}{{ mood }}", "mood": "calm"},
        {"chat_template": "{% generation %}{% set x = 1 %}a{% endgeneration %}{{ x }}"},
    ],
)
def test_chat_options(options, tmp_path):
    transformers.AutoTokenizer.from_pretrained(REAL[2]).save_pretrained(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools | tojson }}{{ documents }}{{ eos_token }}"
    )
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    chat = [CALL, *chat] if "chat_template" in options else chat
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = models.Tokenizer(tmp_path).chat(chat, **{"add_generation_prompt": False} | options)
    assert found == theirs.apply_chat_template(chat, return_dict=False, **options)
