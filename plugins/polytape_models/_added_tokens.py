"""Merges the added and special tokens from a model's files, in the order transformers uses."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from polytape_models._folder import Folder, ModelError, Settings

# The arguments of `tokenizers.AddedToken`, plus "bare" for a token that was given as a string.
# Transformers never treats a string as a duplicate of a token object.
Token = dict[str, Any]

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class AddedTokens(NamedTuple):
    """Tokens that are `listed` by id, `named` ones such as `eos_token`, and `extra` ones."""

    listed: list[Token]
    named: dict[str, Token]
    extra: list[Token]

    def to_add(self, present: Collection[Token]) -> list[Token]:
        """Return the tokens to add, in order.

        A new token gets the next free id, and a known one gets these flags.
        """
        # A token is special if it has a name, or if any file marks it as special.
        names = {token["content"] for token in self.named.values()}
        names |= {token["content"] for token in (*present, *self.listed) if token["special"]}
        missing = [x | {"special": True} if x["content"] in names else x for x in self.listed]
        known = {token["content"] for token in (*present, *missing)}
        for token in (*(x | {"special": True} for x in self.named.values()), *self.extra):
            if token["content"] not in known and token not in missing:
                missing.append(token)
        return [{key: x[key] for key in ("content", *_FLAGS)} for x in missing]


def stored_tokens(stored: Settings) -> dict[int, Token]:
    """Return the added tokens of tokenizer.json, by id."""
    entries = stored.get_list("added_tokens", dict, default=())
    return {_id(x.get("id"), stored.where): _token(x, stored.where) for x in entries}


def read_added_tokens(
    folder: Folder, stored: Settings, settings: Settings, defaults: Mapping[str, Any]
) -> AddedTokens:
    """Read the added tokens. An `added_tokens_decoder` setting overrides all other files."""
    named, extra = _special_tokens(Settings({**defaults, **settings.values}, settings.where))
    if "added_tokens_decoder" in settings:
        decoder = settings.section("added_tokens_decoder")
        listed = {
            _id(key, decoder.where): _token(x, decoder.where) for key, x in decoder.values.items()
        }
    else:
        legacy = folder.settings("special_tokens_map.json", optional=True)
        legacy_named, legacy_extra = _special_tokens(legacy)
        named |= legacy_named
        if "extra_special_tokens" in legacy:
            extra += legacy_extra
        # When reading added_tokens.json, transformers ignores defaults and token objects in the
        # settings.
        strings = (x for x in _STANDARD if isinstance(settings.values.get(x), str))
        special = {x["content"] for x in (*map(named.get, (*strings, *legacy_named)), *extra) if x}
        extra = extra or legacy_extra
        added = folder.settings("added_tokens.json", optional=True)
        listed = {
            _id(key, added.where): _token({"content": text, "special": text in special}, "")
            for text, key in added.values.items()
        }
        # The flags from added_tokens.json apply to a standard name, even if tokenizer.json gives
        # the same id to another token.
        by_text = {token["content"]: token for token in listed.values()}
        for name in _STANDARD:
            if token := named.get(name):
                named[name] = by_text.get(token["content"], token)
        listed |= stored_tokens(stored)
    in_order = {name: token for name in (*_STANDARD, *named) if (token := named.get(name))}
    return AddedTokens([listed[key] for key in sorted(listed)], in_order, extra)


def _special_tokens(settings: Settings) -> tuple[dict[str, Token | None], list[Token]]:
    """Return the named and the unnamed special tokens. A name set to null has no token."""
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
    """Normalize a token. One that is given as a plain string is special."""
    values = {"content": given, "special": True} if isinstance(given, str) else given
    token = Settings(values, where)
    special = token.get("special", bool, special)
    defaults = {"special": special, "normalized": not special}
    flags = {flag: token.get(flag, bool, defaults.get(flag, False)) for flag in _FLAGS}
    return {"content": token.get("content", str), **flags, "bare": isinstance(given, str)}


def _id(given: Any, where: str) -> int:
    if not (str(given).isdecimal() and len(str(given)) <= 10):
        raise ModelError(f"{where}: a token's id must be a whole number, not {given!r:.40}")
    return int(given)
