"""An asset of a document as an `Asset`."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from polytape_pipeline._asset import Access, Confined
from polytape_pipeline._errors import AssetError, hint, is_integer
from polytape_pipeline._json import schema

_BINARY = ("binary", "bin", "weights", "texture", "lut", "lookuptable", "tensor")


def asset_of(given: schema.Asset, folder: Path, access: Access) -> Confined:
    """One whose source is malformed fails when it is loaded."""
    try:
        source = source_of(given, folder)
    except AssetError as error:
        source = {"problem": str(error)}
    options: dict[str, Any] = {"required": given.required, "strategy": given.strategy}
    return Confined(given.name, **source, **options, cache=given.cache, access=access)


def source_of(given: schema.Asset, folder: Path) -> dict[str, Any]:
    """The arguments of `Confined` for it, or an AssetError."""
    source = given.source
    kind = "embedded" if source.type is None else source.type
    if kind not in schema.SOURCE_TYPES:
        raise AssetError(f"no source has the type {kind!r:.60}; {hint(kind, schema.SOURCE_TYPES)}")
    if kind == "file":
        return {"path": folder / _text(source.path, "path")}
    if kind == "url":
        return {"url": _text(source.url, "url")}
    if kind != "embedded":
        return {"problem": "nothing generates assets"} if kind == "generated" else {}
    if source.text is not None:
        if not isinstance(source.text, str):
            raise AssetError(f"text is a string, not {source.text!r:.60}")
        return {"data": source.text}
    if source.bytes is None and source.data is None:
        raise AssetError("an embedded source needs text, bytes or data")
    is_binary = source.bytes is not None or (given.type_hint or "").lower() in _BINARY
    data = source.data if source.bytes is None else source.bytes
    return {"data": data if isinstance(data, str) and not is_binary else _bytes(data)}


def _text(given: Any, key: str) -> str:
    if not isinstance(given, str) or not given:
        raise AssetError(f"the source needs its {key}, as a string")
    return given


def _bytes(given: Any) -> bytes:
    if isinstance(given, str):
        try:  # Dart takes the alphabet for addresses too.
            return base64.b64decode(given.replace("-", "+").replace("_", "/"), validate=True)
        except ValueError as error:
            raise AssetError(f"the bytes are not base64: {error}") from None
    if not isinstance(given, list) or not all(is_integer(x) and 0 <= x < 256 for x in given):
        raise AssetError("bytes are base64, or a list of integers from 0 to 255")
    return bytes(given)
