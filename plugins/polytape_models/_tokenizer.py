"""A tokenizer that matches transformers' AutoTokenizer for the same folder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._added_tokens import read_added_tokens, stored_tokens
from polytape_models._chat import TEMPLATE_FILES, ChatPrompt, render
from polytape_models._folder import Folder, ModelError, Settings, Source, import_optional
from polytape_models._language import check_count
from polytape_models._tokenizer_classes import tokenizer_class

_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_NOT_IMPLEMENTED = {"fast_tokenizer_files": [], "init_inputs": [], "fix_mistral_regex": False}
_CLEAN_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
# Each pattern above is a space and at most three more characters. None can span the end of a prefix
# that ends in three non-spaces, so such a prefix is safe to clean up and emit.
_STABLE_PREFIX = re.compile(r".*[^ ]{3}", re.DOTALL)


class Tokenizer:
    """Converts between text and tokens, with the same results as transformers 5's `AutoTokenizer`.

    The model's folder must have a tokenizer.json. The text is never truncated or padded.

    Added and special tokens come from tokenizer_config.json and tokenizer.json. If there is no
    `added_tokens_decoder`, special_tokens_map.json and added_tokens.json are read too.

    The normalizer, pre-tokenizer and decoder are those of the class that `tokenizer_class` or the
    `model_type` selects: GPT-2, Llama, Qwen2, BERT, DistilBERT, RoBERTa, BART, MPNet, XLM-RoBERTa
    or T5. The class reads `add_prefix_space`, `legacy`, `do_lower_case`, `strip_accents` and
    `tokenize_chinese_chars`. tokenizer.json is used unchanged if the `model_type` selects none of
    these classes, if it selects a byte-level class for a vocabulary that is not byte-level, or if
    you pass `tokenizer_class="TokenizersBackend"`.

    The special tokens around a text come from the class or from the post-processor in
    tokenizer.json. As in transformers 5, `add_bos_token` and `add_eos_token` are ignored.
    `split_special_tokens` and `clean_up_tokenization_spaces` are followed, but the latter does not
    apply to BPE.

    Transformers uses version 0 of the `tokenizers` library. Version 1 decodes an added token that
    is marked `normalized` without a leading space, and rejects Qwen2 with `add_prefix_space`.

    Args:
        model: A folder or a model name on Hugging Face, as for `load`.
        **overrides: Replace entries of tokenizer_config.json.

    Raises:
        ModelError: For any other `tokenizer_class`, and for the settings `fix_mistral_regex`,
            `fast_tokenizer_files` and `init_inputs`.
    """

    def __init__(self, model: Source, **overrides: Any) -> None:
        self._folder = folder = Folder(model)
        folder.fetch(*_FILES, *TEMPLATE_FILES)
        stored = folder.settings("tokenizer.json")
        given = folder.settings("tokenizer_config.json", optional=True)
        given = Settings({**given.values, **overrides}, given.where)
        for key, neutral in _NOT_IMPLEMENTED.items():
            given.choice(key, [neutral])
        kind = tokenizer_class(stored, given, folder.settings("config.json", optional=True))
        padding = {"pad_token": stored.section("padding").get("pad_token", str, None)}
        added = read_added_tokens(folder, stored, given, {**padding, **kind.defaults})
        self._settings = given
        self._special = {name: token["content"] for name, token in added.named.items()}

        # A prompt must never be silently truncated or padded.
        pipeline = {**stored.values, "padding": None, "truncation": None}
        if kind.pipeline is not None:
            kept = None if kind.template else stored.values.get("post_processor")
            pipeline = {"version": "1.0", "added_tokens": [], "post_processor": kept}
            pipeline |= kind.pipeline(
                stored, Settings({**given.values, **self._special}, given.where)
            )
        tokens = added.to_add(stored_tokens(Settings(pipeline, stored.where)).values())
        if kind.resets_flags:
            special = (*added.named.values(), *added.extra)
            tokens += [{"content": token["content"], "special": True} for token in special]
        self._split_special = given.get("split_special_tokens", bool, False)
        self._backend = _build_backend(pipeline, tokens, stored.where)
        self._prefix, self._suffix = (self._id_of(name) for name in kind.template or (None, None))
        is_bpe = "merges" in stored.section("model")
        self._clean_spaces = given.get("clean_up_tokenization_spaces", bool, False) and (
            not is_bpe or given.get(_CLEAN_BPE, bool, False)
        )

    def _id_of(self, name: str | None) -> list[int]:
        """Return a list with the id of a special token such as `eos_token`, or an empty list."""
        return [self._backend.token_to_id(self._special[name])] if name in self._special else []

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text, with the special tokens that the model expects.

        If that gives no tokens at all, as for an empty text, return the model's BOS token.
        """
        tokens = self._prefix + self._encode_raw(text, add_special_tokens=True) + self._suffix
        if tokens:
            return tokens
        for file in ("generation_config.json", "config.json"):
            first = self._folder.settings(file, optional=True).values.get("bos_token_id")
            if type(first) is int:
                return [first]
        return []

    def _encode_raw(self, text: str, **options: bool) -> list[int]:
        if not isinstance(text, str):
            raise pt.DTypeError(f"the text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise pt.ArgumentError(f"the text is not valid Unicode: {error}") from None
        if hasattr(self._backend, "encode_special_tokens"):  # Version 1 takes an argument instead.
            self._backend.encode_special_tokens = self._split_special
        else:
            options["encode_special_tokens"] = self._split_special
        try:
            return [int(token) for token in self._backend.encode(text, **options).ids]
        except Exception as error:  # For example, an unknown character and no unknown token.
            raise ModelError(f"the tokenizer of {self._folder} failed: {error}") from None

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of some tokens, without special tokens."""
        text = self._decode_raw(tokens)
        return _clean_up_spaces(text) if self._clean_spaces else text

    def _decode_raw(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return self._backend.decode(_token_ids(tokens), skip_special_tokens=not special)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Decode tokens incrementally, yielding pieces of text that never split a character.

        Args:
            tokens: The tokens, such as the iterator from `Generator.generate`.
            after: The prompt's tokens, which some tokenizers need to place the first space.
        """
        pieces = self._pieces(tokens, after)
        return _clean_up_stream(pieces) if self._clean_spaces else pieces

    def _pieces(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        window = _token_ids(after)  # The whole prompt, as a suffix may start mid-character.
        done, emitted = len(window), self._decode_raw(window)
        for token in tokens:
            window.append(token)
            text = self._decode_raw(window)
            if len(text) > len(emitted) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(emitted) :]
                window = window[done:]
                done, emitted = len(window), self._decode_raw(window)
        if rest := self._decode_raw(window)[len(emitted) :]:
            yield rest

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> ChatPrompt:
        """Apply the model's chat template, and return the tokens up to the model's reply.

        The template is the only code from a model that is ever run. It runs in Jinja's sandbox,
        which does not limit its time or memory.

        Args:
            messages: A string, which is a single user message, or a list of dicts that each have a
                `role`, and a `content` or `tool_calls`.
            **variables: Passed to the template, along with the special tokens and
                `add_generation_prompt=True`. Three have a special meaning. `tools` is a list of
                JSON schemas, and selects the model's `tool_use` template if it has one.
                `chat_template` is a template, or the name of one of the model's.
                `continue_final_message=True` leaves the last message open for the model to
                continue.

        Raises:
            ModelError: If the model has no template, the template fails, or the settings ask for
                `sanitize_control_tokens`.
        """
        text = render(self._folder, self._settings, messages, **self._special | variables)
        return ChatPrompt(
            self._encode_raw(text, add_special_tokens=False), self._id_of("eos_token")
        )


def _build_backend(pipeline: Any, tokens: Iterable[Mapping[str, Any]], where: str) -> Any:
    tokenizers = import_optional("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        tokenizer.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before version 1, the library raises a plain Exception.
        raise ModelError(f"{where} is damaged, or does not fit its settings: {error}") from None


def _clean_up_spaces(text: str) -> str:
    """Remove the spaces before punctuation and inside contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _clean_up_stream(pieces: Iterable[str]) -> Iterator[str]:
    pending = ""
    for piece in pieces:
        pending += piece
        if stable := _STABLE_PREFIX.match(pending):
            yield _clean_up_spaces(stable[0])
            pending = pending[stable.end() :]
    if pending:
        yield _clean_up_spaces(pending)


def _token_ids(tokens: Iterable[int]) -> list[int]:
    if not np.iterable(tokens):
        raise pt.DTypeError(f"tokens must be a list of integers, not {tokens!r}")
    ids = [check_count(token, "a token", 0) for token in tokens]
    if max(ids, default=0) >= 2**32:  # The library's own limit.
        raise pt.IndexingError(f"no tokenizer has the token {max(ids)}")
    return ids
