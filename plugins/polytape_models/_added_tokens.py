"""Merges the added and special tokens that a model's files name, in the order of transformers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from polytape_models._folder import Folder, ModelError, Settings

# The arguments of `tokenizers.AddedToken`, and "bare" for one that was given as a string:
# transformers never takes a string for a repeat of an object.
Token = dict[str, Any]

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class AddedTokens(NamedTuple):
    """Those that the files list by id, those with a name such as `eos_token`, and the others."""

    listed: list[Token]
    named: dict[str, Token]
    extra: list[Token]

    def to_add(self, present: Collection[Token]) -> list[Token]:
        """In order: a new token gets the next free id, and a known one these flags."""
        # A token that is named, or that any file calls special, is special.
        names = {token["content"] for token in self.named.values()}
        names |= {token["content"] for token in (*present, *self.listed) if token["special"]}
        missing = [x | {"special": True} if x["content"] in names else x for x in self.listed]
        known = {token["content"] for token in (*present, *missing)}
        for token in (*(x | {"special": True} for x in self.named.values()), *self.extra):
            if token["content"] not in known and token not in missing:
                missing.append(token)
        return [{key: x[key] for key in ("content", *_FLAGS)} for x in missing]


def stored_tokens(stored: Settings) -> dict[int, Token]:
    """The added tokens of tokenizer.json, by id."""
    entries = stored.several("added_tokens", dict, default=())
    return {_id(x.get("id"), stored.where): _token(x, stored.where) for x in entries}


def read_added_tokens(
    folder: Folder, stored: Settings, settings: Settings, defaults: Mapping[str, Any]
) -> AddedTokens:
    """With an `added_tokens_decoder` in the settings, the other files have no say."""
    named, extra = _special_tokens(Settings({**defaults, **settings.values}, settings.where))
    if "added_tokens_decoder" in settings:
        decoder = settings.section("added_tokens_decoder")
        listed = {
            _id(key, decoder.where): _token(x, decoder.where) for key, x in decoder.values.items()
        }
    else:
        older = folder.settings("special_tokens_map.json", optional=True)
        older_named, older_extra = _special_tokens(older)
        named |= older_named
        if "extra_special_tokens" in older:
            extra += older_extra
        # For added_tokens.json, transformers passes over objects in the settings, and defaults.
        strings = (x for x in _STANDARD if isinstance(settings.values.get(x), str))
        special = {x["content"] for x in (*map(named.get, (*strings, *older_named)), *extra) if x}
        extra = extra or older_extra
        added = folder.settings("added_tokens.json", optional=True)
        listed = {
            _id(key, added.where): _token({"content": text, "special": text in special}, "")
            for text, key in added.values.items()
        }
        # Its flags hold for a standard name, even if tokenizer.json gives the id to another token.
        by_text = {token["content"]: token for token in listed.values()}
        for name in _STANDARD:
            if token := named.get(name):
                named[name] = by_text.get(token["content"], token)
        listed |= stored_tokens(stored)
    in_order = {name: token for name in (*_STANDARD, *named) if (token := named.get(name))}
    return AddedTokens([listed[key] for key in sorted(listed)], in_order, extra)


def _special_tokens(settings: Settings) -> tuple[dict[str, Token | None], list[Token]]:
    """The named and the unnamed ones. A name that is set to null has no token."""
    values: Mapping[str, Any] = settings.values
    given = {
        name: value
        for name, value in values.items()
        if name in _STANDARD or (name.endswith("_token") and isinstance(value, str | dict))
    }
    key = "extra_special_tokens"
    if isinstance(values.get(key), dict):
        given |= values[key]
    if not values.get(key) or isinstance(values[key], dict):
        key = "additional_special_tokens"
    named = {
        name: _token(value, f"{settings.where}: {name}", special=True) if value else None
        for name, value in given.items()
    }
    return named, [_token(x, f"{settings.where}: {key}") for x in settings.get(key, list, [])]


def _token(given: Any, where: str, *, special: bool = False) -> Token:
    """A bare string is a special token."""
    values = {"content": given, "special": True} if isinstance(given, str) else given
    token = Settings(values, where)
    special = token.get("special", bool, special)
    defaults = {"special": special, "normalized": not special}
    flags = {flag: token.get(flag, bool, defaults.get(flag, False)) for flag in _FLAGS}
    return {"content": token.get("content", str), **flags, "bare": isinstance(given, str)}


def _id(given: Any, where: str) -> int:
    if not (str(given).isdecimal() and len(str(given)) <= 10):
        raise ModelError(f"{where}: a token's id is a whole number, not {given!r:.40}")
    return int(given)
