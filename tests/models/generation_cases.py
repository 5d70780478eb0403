"""Generation settings, with the tokens that transformers 5 gives for them on a small Llama.

tests/peers/test_model_settings.py checks the tokens. Transformers also gives the final stop token.
"""

import json
from typing import NamedTuple

from tests.models.folders import write, write_tokenizer


class Case(NamedTuple):
    settings: dict | None
    tokens: list
    ended: str = "max-tokens"
    config: dict | None = None
    prompt: tuple = (104, 105)


def write_case(folder, case):
    write_tokenizer(write(folder, "llama", **case.config or {}))
    if case.settings is not None:
        settings = {"do_sample": False, "max_length": 12, **case.settings}
        (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


PLAIN = [100, 38, 84, 167, 1, 1, 1, 84, 15, 231]
CASES = {
    "max_length": Case({}, PLAIN),
    "max_new_tokens": Case({"max_new_tokens": 3}, PLAIN[:3]),
    "greedy at any temperature": Case({"temperature": 5.0, "typical_p": 0.5}, PLAIN),
    "a list of end tokens": Case({"eos_token_id": [7, 167]}, PLAIN[:3], "stop-token"),
    "config.json alone": Case(
        None,
        [100, 38, 84, 167],
        "stop-token",
        {"do_sample": False, "eos_token_id": 1, "max_length": 9},
    ),
    "config.json is not merged": Case({}, PLAIN, config={"eos_token_id": 84, "max_length": 4}),
    "min_length": Case(
        {"eos_token_id": [84, 1], "min_length": 6},
        [100, 38, 279, 187, 142, 142, 142, 142, 142, 142],
    ),
    "min_length is reached": Case({"eos_token_id": 84, "min_length": 4}, PLAIN[:2], "stop-token"),
    "min_new_tokens": Case(
        {"eos_token_id": 1, "min_new_tokens": 5, "min_length": 3},
        [100, 38, 84, 167, 283, 188, 84, 15, 231, 236],
    ),
    "repetition_penalty": Case(
        {"repetition_penalty": 1.5}, [100, 38, 84, 167, 1, 121, 187, 92, 273, 39]
    ),
    "no_repeat_ngram_size": Case(
        {"no_repeat_ngram_size": 2}, [100, 38, 84, 167, 1, 1, 78, 281, 84, 122]
    ),
    "no token twice": Case(
        {"no_repeat_ngram_size": 1}, [100, 38, 84, 167, 1, 121, 187, 92, 273, 39]
    ),
    "suppress_tokens": Case(
        {"suppress_tokens": [84, 5000]}, [100, 38, 279, 187, 142, 142, 142, 142, 142, 142]
    ),
    "begin_suppress_tokens": Case(
        {"begin_suppress_tokens": [100, 38]}, [138, 100, 281, 281, 241, 281, 241, 281, 241, 15]
    ),
    "bad_words_ids": Case(
        {"bad_words_ids": [[167, 1], [7, 38], [231]]}, [100, 38, 84, 167, 283, 188, 84, 15, 15, 200]
    ),
    "no bad end token": Case(
        {"bad_words_ids": [[84], [9]], "eos_token_id": 84}, PLAIN[:2], "stop-token"
    ),
    "sequence_bias": Case(
        {"sequence_bias": [[[38, 9], 50.0], [[1], 1.5]], "repetition_penalty": 1.3},
        [100, 38, 9, 140, 142, 138, 222, 231, 1, 273],
    ),
    "forced tokens": Case(
        {"forced_bos_token_id": 97, "forced_eos_token_id": 5, "begin_suppress_tokens": [115]},
        [97, 231, 113, 41, 41, 218, 192, 115, 187, 95, 5],
        prompt=(32,),
    ),
    "stop_strings": Case({"stop_strings": ["zz", "&T"]}, PLAIN[:3], "stop-string"),
    "a stop string from the prompt on": Case({"stop_strings": "id"}, PLAIN[:1], "stop-string"),
    "a stop string within the prompt": Case({"stop_strings": ["hi"]}, PLAIN),
    "a stop string within a token": Case(
        {"stop_strings": "w2"}, [292], "stop-string", prompt=(97, 98)
    ),
}
