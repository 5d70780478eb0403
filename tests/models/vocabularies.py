"""Small tokenizer.json files of each kind, and folders that hold them."""

import json

FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def _numbered(*tokens):
    return {token: number for number, token in enumerate(tokens)}


_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
BYTE_LEVEL = {
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_DIGITS, _LEVEL]},
    "decoder": _LEVEL,
    "model": {
        "type": "BPE",
        "vocab": _numbered(*"abĠ1.<>/s", "Ġa", "11", "Ġ.", *"AÃ©eÌģ'"),
        "merges": ["Ġ a", "1 1", "Ġ ."],
    },
}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BOS = {"SpecialToken": {"id": "<s>", "type_id": 0}}
_A, _B = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
SENTENCEPIECE = {
    "added_tokens": [
        {"id": number, "content": token, "special": True, **FLAGS}
        for number, token in enumerate(("<unk>", "<s>", "</s>"))
    ],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [{"type": "Prepend", "prepend": "▁"}, _SPACES],
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [_BOS, _A],
        "pair": [_BOS, _A, _B],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    },
    "decoder": {"type": "Fuse"},
    "model": {
        "type": "BPE",
        "vocab": _numbered("<unk>", "<s>", "</s>", *"ab▁", "▁a", *"1.<>/sAée\u0301'"),
        "merges": ["▁ a"],
    },
}
WORD_PIECES = {
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    "model": {
        "type": "WordPiece",
        "vocab": _numbered("[UNK]", "[CLS]", "[SEP]", *"abA.'sée", "##a", "##b"),
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
}


def write_files(folder, tokenizer, **files):
    """Each keyword is a JSON file's name without its suffix."""
    folder.mkdir(exist_ok=True)
    files["tokenizer"] = {"version": "1.0", "added_tokens": [], **tokenizer}
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


# Each case: tokenizer.json, the other files, a text, and what transformers 5 encodes and decodes.
TOKEN_CASES = {
    "two files give one id to two tokens": (
        WORD_PIECES | {"added_tokens": [{"id": 13, "content": "<a>", "special": True} | FLAGS]},
        {
            "tokenizer_config": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "pad_token": {"content": "<b>", "single_word": True, "__type": "AddedToken"},
            },
            "added_tokens": {"<b>": 13},
        },
        "a<b>b",
        [3, 14, 4],
        "a b",
    ),
    "a string after two objects of its text": (
        WORD_PIECES,
        {
            "tokenizer_config": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": {"content": "<s>", "normalized": False, "__type": "AddedToken"},
                "pad_token": {"content": "<s>", "single_word": True, "__type": "AddedToken"},
                "additional_special_tokens": ["<s>"],
            }
        },
        "a<s>b",
        [3, 13, 4],
        "a b",
    ),
    "added_tokens_decoder": (
        BYTE_LEVEL,
        {
            "tokenizer_config": {
                "added_tokens_decoder": {
                    "19": {"content": "<a>", "special": True, "lstrip": True},
                    "20": {"content": "ab"},
                }
            }
        },
        "b <a>ab",
        [1, 19, 20],
        "bab",
    ),
    "a named token": (
        BYTE_LEVEL,
        {"tokenizer_config": {"eos_token": "<b>", "additional_special_tokens": ["<a>"]}},
        "<a>a<b>",
        [20, 0, 19],
        "a",
    ),
    "the older files": (
        BYTE_LEVEL,
        {
            "special_tokens_map": {"eos_token": {"content": "<b>", "rstrip": True}},
            "added_tokens": {"<a>": 19},
        },
        "<a><b> a",
        [19, 20, 0],
        "<a>a",
    ),
    "the older files are outdated": (
        BYTE_LEVEL,
        {"tokenizer_config": {"added_tokens_decoder": {}}, "added_tokens": {"<a>": 19}},
        "<a>",
        [5, 0, 6],
        "<a>",
    ),
    "split_special_tokens": (
        BYTE_LEVEL,
        {"tokenizer_config": {"eos_token": "<a>", "split_special_tokens": True}},
        "<a>",
        [5, 0, 6],
        "<a>",
    ),
    "no class": (
        BYTE_LEVEL,
        {"tokenizer_config": {"add_prefix_space": True}},
        "a11",
        [0, 3, 3],
        "a11",
    ),
    "GPT-2's class": (
        BYTE_LEVEL,
        {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
        "a11<|endoftext|>",
        [9, 10, 19],
        " a11",
    ),
    "Qwen2's class": (
        BYTE_LEVEL,
        {"config": {"model_type": "qwen2"}},
        "e\u030111",
        [13, 14, 3, 3],
        "é11",
    ),
    "Llama's class": (
        SENTENCEPIECE,
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer"}},
        "a</s>a",
        [1, 6, 2, 3],
        "aa",
    ),
    "Llama's legacy": (
        SENTENCEPIECE,
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "legacy": True}},
        "a</s>a",
        [1, 6, 2, 6],
        "a a",
    ),
    "Llama without a first space": (
        SENTENCEPIECE,
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}},
        "a a",
        [1, 3, 6],
        "a a",
    ),
    "Mistral has no class": (
        SENTENCEPIECE,
        {
            "tokenizer_config": {"tokenizer_class": "LlamaTokenizer"},
            "config": {"model_type": "mistral"},
        },
        "a</s>a",
        [1, 6, 2, 6],
        "▁a▁a",
    ),
    "the post-processor overrules add_bos_token": (
        SENTENCEPIECE,
        {"tokenizer_config": {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}},
        "a",
        [1, 6],
        "▁a",
    ),
    "BERT's class": (
        WORD_PIECES,
        {"config": {"model_type": "bert"}},
        "Ab \xe9",
        [1, 3, 12, 10, 2],
        "ab e",
    ),
    "do_lower_case": (
        WORD_PIECES,
        {"tokenizer_config": {"tokenizer_class": "BertTokenizer", "do_lower_case": False}},
        "Ab \xe9",
        [1, 5, 12, 9, 2],
        "Ab é",
    ),
    "clean_up_tokenization_spaces": (
        WORD_PIECES,
        {"tokenizer_config": {"clean_up_tokenization_spaces": True}},
        "abba's abb.",
        [3, 12, 12, 11, 7, 8, 3, 12, 12, 6],
        "abba's abb.",
    ),
    "BPE is not cleaned up": (
        BYTE_LEVEL,
        {"tokenizer_config": {"clean_up_tokenization_spaces": True}},
        "a .",
        [0, 11],
        "a .",
    ),
}
