"""The tokenizer classes of transformers 5.

Each class takes only the vocabulary, the merges and the post-processor from tokenizer.json. It
builds the rest of the pipeline from tokenizer_config.json and its own defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from polytape_models._folder import ModelError, Settings

Json = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": True}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    """How a class builds its pipeline, in the format of tokenizer.json."""

    pipeline: Callable[[Settings, Settings], Json] | None = None
    """Takes tokenizer.json and the settings. If it is None, tokenizer.json is used unchanged."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    template: tuple[str | None, str] | None = None
    """The special tokens before and after a text, in place of the stored post-processor."""
    resets_flags: bool = False
    """Whether special tokens lose their `lstrip`, `rstrip`, `single_word` and `normalized`."""


def _bpe(stored: Settings, **options: bool) -> Json:
    model = stored.section("model")
    vocabulary, merges = model.get("vocab", dict), model.get("merges", list)
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def _gpt2(stored: Settings, settings: Settings) -> Json:
    add_prefix_space = settings.get("add_prefix_space", bool, False)
    return {
        "model": _bpe(stored),
        "pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": add_prefix_space, "use_regex": True},
        "decoder": _BYTE_LEVEL,
    }


def _qwen2(stored: Settings, settings: Settings) -> Json:
    base = _gpt2(stored, settings)
    words = {"pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [{"type": "Split", **words}, base["pre_tokenizer"] | {"use_regex": False}]
    return base | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _llama(stored: Settings, settings: Settings) -> Json:
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoders: list[Json] = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    scheme = "never"
    if settings.get("add_prefix_space", bool, True):
        scheme = "always" if settings.get("legacy", bool, False) else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": _bpe(stored, fuse_unk=True, byte_fallback=True),
        "pre_tokenizer": _METASPACE | {"prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _bert(stored: Settings, settings: Settings) -> Json:
    return {
        "model": {
            "type": "WordPiece",
            "vocab": stored.section("model").get("vocab", dict),
            "unk_token": settings.get("unk_token", str),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
            "strip_accents": settings.get("strip_accents", bool, None),
            "lowercase": settings.get("do_lower_case", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(stored: Settings, unknown: int, add_prefix_space: bool) -> Json:
    normalizer = stored.section("normalizer").values
    normalizers = normalizer.get("normalizers", [normalizer])
    metaspace = _METASPACE | {"prepend_scheme": "always" if add_prefix_space else "never"}
    vocabulary = stored.section("model").get("vocab", list)
    steps = [{"type": "WhitespaceSplit"}, metaspace]
    return {
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": unknown},
        "normalizer": next((x for x in normalizers if x.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": metaspace,
    }


def _xlm_roberta(stored: Settings, settings: Settings) -> Json:
    return _unigram(stored, 3, settings.get("add_prefix_space", bool, True))


def _t5(stored: Settings, settings: Settings) -> Json:
    return _unigram(stored, 2, True)


def _tokens(**named: str | None) -> Json:
    return {f"{name}_token": token for name, token in named.items()}


_END = "<|endoftext|>"
_ROBERTA_TOKENS = _tokens(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_STORED = TokenizerClass()
_BERT = TokenizerClass(_bert, _BERT_TOKENS, ("cls_token", "sep_token"))
_ROBERTA = TokenizerClass(_gpt2, _ROBERTA_TOKENS, ("cls_token", "sep_token"))
_CLASSES = {
    **dict.fromkeys(("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend"), _STORED),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _tokens(bos=_END, eos=_END, unk=_END, pad=None)),
    "LlamaTokenizer": TokenizerClass(_llama, _tokens(bos="<s>", eos="</s>", unk="<unk>")),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2, _tokens(eos=_END, unk=_END, pad=_END), resets_flags=True
    ),
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer"), _BERT),
    **dict.fromkeys(("RobertaTokenizer", "BartTokenizer"), _ROBERTA),
    "MPNetTokenizer": replace(_BERT, defaults=_ROBERTA_TOKENS | _tokens(unk="[UNK]")),
    "XLMRobertaTokenizer": TokenizerClass(
        _xlm_roberta, _ROBERTA_TOKENS, ("bos_token", "eos_token")
    ),
    "T5Tokenizer": TokenizerClass(
        _t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>"), (None, "eos_token")
    ),
}
_BY_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    **dict.fromkeys(("roberta", "bart"), "RobertaTokenizer"),
    "mpnet": "MPNetTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "t5": "T5Tokenizer",
}


def tokenizer_class(stored: Settings, settings: Settings, config: Settings) -> TokenizerClass:
    """Return the class that AutoTokenizer would pick for these files."""
    model_type = config.get("model_type", str, None)
    name = settings.get("tokenizer_class", str, None) or config.get("tokenizer_class", str, None)
    is_byte_level = any(
        "ByteLevel" in str(stored.values.get(part)) for part in ("pre_tokenizer", "decoder")
    )
    if model_type == "mistral":
        return _STORED
    if name is None or model_type == "qwen2":
        # A byte-level pipeline would drop the text of any other kind of vocabulary.
        if model_type in ("gpt2", "qwen2") and not is_byte_level:
            return _STORED
        name = _BY_MODEL_TYPE.get(model_type, "TokenizersBackend")
    name = name.removesuffix("Fast")
    if name == "LlamaTokenizer" and is_byte_level:
        return _STORED
    if name not in _CLASSES:
        raise ModelError(
            f"{settings.where}: 'tokenizer_class' is {name!r}, but Polytape supports only "
            f"{', '.join(_CLASSES)}. To use tokenizer.json as it is, call "
            "Tokenizer(model, tokenizer_class='TokenizersBackend')"
        )
    return _CLASSES[name]
