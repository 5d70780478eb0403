"""Text to tokens and back, and a model's chat template."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

import polytape as pt
from polytape_models._folder import Folder, ModelError, Source, library
from polytape_models._language import count_of

_TEMPLATE = "chat_template.jinja"
# Transformers' own tag, which only marks what is trained on.
_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class Tokenizer:
    """The tokenizer.json of a model in a folder, or with a name on Hugging Face."""

    def __init__(self, model: Source) -> None:
        tokenizers = library("tokenizers")
        self._folder = folder = Folder(model)
        folder.fetch(
            "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _TEMPLATE
        )
        stored = folder.settings("tokenizer.json")
        self._settings = folder.settings("tokenizer_config.json", optional=True)
        self._settings.choice("split_special_tokens", [False])
        # A prompt must never be cut or padded in silence.
        plain = {**stored.values, "padding": None, "truncation": None}
        first = stored.section("pre_tokenizer").values
        if first.get("type") == "ByteLevel" and "add_prefix_space" in self._settings:
            spaced = self._settings.get("add_prefix_space", bool)
            plain["pre_tokenizer"] = {**first, "add_prefix_space": spaced}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
            self._own = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # Before its version 1, the library raises just this class.
            raise ModelError(f"{stored.where} is damaged: {error}") from None

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model expects. No text at all gives its first token."""
        tokens = self._encoded(text, add_special_tokens=True)
        first = self._folder.settings("config.json", optional=True) if not tokens else None
        if first is not None and type(token := first.values.get("bos_token_id")) is int:
            return [token]
        return tokens

    def _encoded(self, text: str, **options: bool) -> list[int]:
        if not isinstance(text, str):
            raise pt.DTypeError(f"a text is a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise pt.ArgumentError(f"the text is no valid Unicode: {error}") from None
        try:
            return [int(token) for token in self._own.encode(text, **options).ids]
        except Exception as error:  # As for a character with no token, where none is for unknowns.
            raise ModelError(f"the tokenizer of {self._folder} failed: {error}") from None

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without special tokens."""
        return self._own.decode(_numbers(tokens), skip_special_tokens=True)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text in pieces as the tokens come, never a part of a character.

        `after` is the prompt, which some tokenizers need to place the first space.
        """
        window = _numbers(after)  # All of it, since a part may begin within a character.
        done, shown = len(window), self.decode(window)
        for token in tokens:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                window = window[done:]
                done, shown = len(window), self.decode(window)
        if rest := self.decode(window)[len(shown) :]:
            yield rest

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """A conversation, up to where the model answers. A string is the user's one message.

        The template also gets the `variables`, such as `tools` or `add_generation_prompt=False`.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            raise pt.ArgumentError("messages are a list of dicts with a 'role' and a 'content'")
        template = _MARK.sub(lambda m: m[1] + ("endif" if m[2] else "if true"), self._template())
        # A template is a stranger's code. The sandbox bounds what it reaches, and not its time.
        sandbox = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        given["messages"] = messages
        try:
            text = sandbox.from_string(template).render(self._special_tokens() | helpers | given)
        except Exception as error:
            raise ModelError(f"the chat template of {self._folder} failed: {error}") from None
        return self._encoded(text, add_special_tokens=False)

    def _template(self) -> str:
        if self._folder.has(_TEMPLATE):
            return (self._folder.path / _TEMPLATE).read_text(encoding="utf-8", errors="replace")
        found = self._settings.values.get("chat_template")
        if isinstance(found, list):
            named = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
            found = next(named, {}).get("template")
        if not isinstance(found, str):
            raise ModelError(f"{self._folder} has no chat template: give it a plain prompt")
        return found

    def _special_tokens(self) -> dict[str, Any]:
        older = self._folder.settings("special_tokens_map.json", optional=True)
        return {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in (*older.values.items(), *self._settings.values.items())
            if name.endswith("_token") and isinstance(token, str | dict)
        }


def _numbers(tokens: Iterable[int]) -> list[int]:
    if not np.iterable(tokens):
        raise pt.DTypeError(f"tokens are a list of integers, not {tokens!r}")
    numbers = [count_of(token, "a token", 0) for token in tokens]
    if max(numbers, default=0) >= 2**32:  # The library's own limit.
        raise pt.IndexingError(f"no tokenizer has the token {max(numbers)}")
    return numbers


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and {"role", "content"} <= message.keys()


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
