"""Text to tokens and back, as transformers' AutoTokenizer does it for the same folder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._added_tokens import read_added_tokens, stored_tokens
from polytape_models._chat import TEMPLATE_FILES, ChatPrompt, render
from polytape_models._folder import Folder, ModelError, Settings, Source, library
from polytape_models._language import count_of
from polytape_models._tokenizer_classes import tokenizer_class

_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_NOT_IMPLEMENTED = {"fast_tokenizer_files": [], "init_inputs": [], "fix_mistral_regex": False}
_CLEAN_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
# Each of those is a space and at most three more characters, so none reaches past such a start.
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)


class Tokenizer:
    """The tokenizer of a model in a folder, or with a name on Hugging Face.

    The `overrides` take the place of what its tokenizer_config.json says.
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

        # A prompt must never be cut or padded in silence.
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
        self._splits = given.get("split_special_tokens", bool, False)
        self._own = _built(pipeline, tokens, stored.where)
        self._before, self._after = (self._id_of(name) for name in kind.template or (None, None))
        is_bpe = "merges" in stored.section("model")
        self._cleans = given.get("clean_up_tokenization_spaces", bool, False) and (
            not is_bpe or given.get(_CLEAN_BPE, bool, False)
        )

    def _id_of(self, name: str | None) -> list[int]:
        """Of a special token such as `eos_token`, if there is one."""
        return [self._own.token_to_id(self._special[name])] if name in self._special else []

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model expects. No text at all gives its first token."""
        tokens = self._before + self._encoded(text, add_special_tokens=True) + self._after
        if tokens:
            return tokens
        for file in ("generation_config.json", "config.json"):
            first = self._folder.settings(file, optional=True).values.get("bos_token_id")
            if type(first) is int:
                return [first]
        return []

    def _encoded(self, text: str, **options: bool) -> list[int]:
        if not isinstance(text, str):
            raise pt.DTypeError(f"a text is a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise pt.ArgumentError(f"the text is no valid Unicode: {error}") from None
        if hasattr(self._own, "encode_special_tokens"):  # Since version 1, it is an argument.
            self._own.encode_special_tokens = self._splits
        else:
            options["encode_special_tokens"] = self._splits
        try:
            return [int(token) for token in self._own.encode(text, **options).ids]
        except Exception as error:  # As for a character with no token, where none is for unknowns.
            raise ModelError(f"the tokenizer of {self._folder} failed: {error}") from None

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without special tokens."""
        text = self._decoded(tokens)
        return _cleaned(text) if self._cleans else text

    def _decoded(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return self._own.decode(_numbers(tokens), skip_special_tokens=not special)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text in pieces as the tokens come, never a part of a character.

        `after` is the prompt, which some tokenizers need to place the first space.
        """
        pieces = self._pieces(tokens, after)
        return _cleaned_pieces(pieces) if self._cleans else pieces

    def _pieces(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        window = _numbers(after)  # All of it, since a part may begin within a character.
        done, shown = len(window), self._decoded(window)
        for token in tokens:
            window.append(token)
            text = self._decoded(window)
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                window = window[done:]
                done, shown = len(window), self._decoded(window)
        if rest := self._decoded(window)[len(shown) :]:
            yield rest

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> ChatPrompt:
        """A conversation, up to where the model answers. A string is the user's one message.

        The template also gets the `variables`, such as `tools` or `add_generation_prompt=False`.
        A Generator ends its answer at this tokenizer's `eos_token`, as well as at the model's.
        """
        text = render(self._folder, self._settings, messages, **self._special | variables)
        return ChatPrompt(self._encoded(text, add_special_tokens=False), self._id_of("eos_token"))


def _built(pipeline: Any, tokens: Iterable[Mapping[str, Any]], where: str) -> Any:
    tokenizers = library("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        tokenizer.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before its version 1, the library raises just this class.
        raise ModelError(f"{where} is damaged, or does not fit its settings: {error}") from None


def _cleaned(text: str) -> str:
    """Without the spaces before punctuation and in contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _cleaned_pieces(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if settled := _SETTLED.match(held):
            yield _cleaned(settled[0])
            held = held[settled.end() :]
    if held:
        yield _cleaned(held)


def _numbers(tokens: Iterable[int]) -> list[int]:
    if not np.iterable(tokens):
        raise pt.DTypeError(f"tokens are a list of integers, not {tokens!r}")
    numbers = [count_of(token, "a token", 0) for token in tokens]
    if max(numbers, default=0) >= 2**32:  # The library's own limit.
        raise pt.IndexingError(f"no tokenizer has the token {max(numbers)}")
    return numbers
