"""Converts the asset declarations of a JSON network to `Asset` objects."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from polytape_pipeline._asset import AccessPolicy, SandboxedAsset
from polytape_pipeline._errors import AssetError, is_integer, suggestion
from polytape_pipeline._json import schema

_BINARY = ("binary", "bin", "weights", "texture", "lut", "lookuptable", "tensor")


def build_asset(config: schema.Asset, folder: Path, access: AccessPolicy) -> SandboxedAsset:
    """Build an asset. If its source is malformed, the error is deferred until it is loaded."""
    try:
        source = parse_source(config, folder)
    except AssetError as error:
        source = {"load_error": str(error)}
    options: dict[str, Any] = {"required": config.required, "strategy": config.strategy}
    return SandboxedAsset(config.name, **source, **options, cache=config.cache, access=access)


def parse_source(config: schema.Asset, folder: Path) -> dict[str, Any]:
    """Return the source's keyword arguments for `SandboxedAsset`, or raise AssetError."""
    source = config.source
    kind = "embedded" if source.type is None else source.type
    if kind not in schema.SOURCE_TYPES:
        raise AssetError(
            f"unknown source type {kind!r:.60}; {suggestion(kind, schema.SOURCE_TYPES)}"
        )
    if kind == "file":
        return {"path": folder / _text(source.path, "path")}
    if kind == "url":
        return {"url": _text(source.url, "url")}
    if kind != "embedded":
        return {"load_error": ("generated assets are not supported")} if kind == "generated" else {}
    if source.text is not None:
        if not isinstance(source.text, str):
            raise AssetError(f"text must be a string, not {source.text!r:.60}")
        return {"data": source.text}
    if source.bytes is None and source.data is None:
        raise AssetError("an embedded source needs text, bytes or data")
    is_binary = source.bytes is not None or (config.type_hint or "").lower() in _BINARY
    data = source.data if source.bytes is None else source.bytes
    return {"data": data if isinstance(data, str) and not is_binary else _bytes(data)}


def _text(config: Any, key: str) -> str:
    if not isinstance(config, str) or not config:
        raise AssetError(f"the source needs {key!r} as a non-empty string")
    return config


def _bytes(config: Any) -> bytes:
    if isinstance(config, str):
        try:  # Dart also accepts the URL-safe alphabet.
            return base64.b64decode(config.replace("-", "+").replace("_", "/"), validate=True)
        except ValueError as error:
            raise AssetError(f"the bytes are not base64: {error}") from None
    if not isinstance(config, list) or not all(is_integer(x) and 0 <= x < 256 for x in config):
        raise AssetError("bytes must be base64 or a list of integers from 0 to 255")
    return bytes(config)
