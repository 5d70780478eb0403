"""Parses a file or a dict into the schema's models, within the size limits."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic

import polytape as pt
from polytape_pipeline._errors import closest_names, suggestion
from polytape_pipeline._json import schema
from polytape_pipeline._json.report import MAX_ISSUES, Report, ReportFull

M = TypeVar("M", bound=schema.Model)
Document = str | os.PathLike[str] | Mapping[str, Any]
MAX_BYTES = 32 << 20
MAX_VALUES = 1_000_000  # An embedded asset's byte list counts as one value.
MAX_DEPTH = 64
_TOO_MANY = f"the document has more than {MAX_VALUES:,} values"
_TOO_DEEP = f"the document nests deeper than {MAX_DEPTH} levels"
_TOO_WIDE = "an integer does not fit in 64 bits"
_PATCH_OPS = ("set_param", "add_operation", "replace_stage")


class _InvalidJson(Exception):
    """The document is not valid JSON, or exceeds a limit, at `location`."""

    def __init__(self, message: str, location: Sequence[int | str] = ()) -> None:
        super().__init__(message)
        self.location = location


def document_name(document: Document, what: str) -> str:
    return what if isinstance(document, Mapping) else os.fspath(document)


def read(document: Document, model: type[M], report: Report) -> M | None:
    """Parse a document, or add errors to `report` and return None. Unknown keys are warnings."""
    if not isinstance(document, str | os.PathLike | Mapping):
        raise pt.DTypeError(f"expected a path or a dict, not {document!r:.60}")
    if isinstance(document, str) and document.lstrip().startswith("{"):
        raise pt.ArgumentError(
            "expected a path or a dict, but got JSON text: parse it with json.loads first"
        )
    try:
        data = document if isinstance(document, Mapping) else _load_file(Path(document))
        found = _to_json_types(data, [], itertools.count(1))
    except _InvalidJson as error:
        report._error("JSON_INVALID", _path(error.location), str(error))
        return None
    with suppress(ReportFull):
        return _parse_model(found, model, report)
    return None


def size_problem(data: bytes) -> str | None:
    """Return why a file is too large to parse, or None.

    Lists and objects cost the most memory, so their opening brackets are counted.
    """
    if len(data) > MAX_BYTES:
        return (
            f"the document has more than {MAX_BYTES:,} bytes: keep large assets in separate files"
        )
    return _TOO_MANY if data.count(b"[") + data.count(b"{") > MAX_VALUES else None


def _load_file(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if problem := size_problem(data):
        raise _InvalidJson(problem)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise _InvalidJson(_describe_syntax_error(error)) from None
    except UnicodeError as error:
        raise _InvalidJson(f"{error}: save it as UTF-8") from None
    except ValueError:  # Python refuses to parse an integer with thousands of digits.
        raise _InvalidJson(_TOO_WIDE) from None
    except RecursionError:
        raise _InvalidJson(_TOO_DEEP) from None


def _parse_model(data: Any, model: type[M], report: Report) -> M | None:
    version = data.get("schema_version") if isinstance(data, dict) else None
    if model is schema.Network and type(version) is int and version != 1:
        message = f"schema_version must be 1, not {version}"
        report._error("UNSUPPORTED_SCHEMA_VERSION", "schema_version", message)
    try:
        found = model.model_validate(data, context=schema.ErrorBudget())
    except pydantic.ValidationError as invalid:
        for error in invalid.errors(include_url=False):
            location = [x for x in error["loc"] if x not in _PATCH_OPS]
            report._error("SCHEMA_INVALID", _path(location), _message(error))
        return None
    for path, key, known in itertools.islice(found.unknown_keys(""), MAX_ISSUES):
        report._warn("KEY_UNKNOWN", path, f"{key!r} is ignored; {suggestion(key, known)}")
    return found


def _to_json_types(data: Any, location: list[int | str], values: Iterator[int]) -> Any:
    """Return a deep copy that uses only JSON's types. `values` counts the values copied."""

    def item(key: int | str, x: Any) -> Any:
        return _to_json_types(x, [*location, key], values)

    if len(location) > MAX_DEPTH:
        raise _InvalidJson(_TOO_DEEP, location)
    if next(values) > MAX_VALUES:
        raise _InvalidJson(_TOO_MANY)
    if isinstance(data, np.generic | np.ndarray):
        data = data.tolist()
    if isinstance(data, Mapping):
        return {_check_text(str(key), location): item(str(key), x) for key, x in data.items()}
    if isinstance(data, list | tuple):
        is_source = location[-2:] in (["source", "bytes"], ["source", "data"])
        if is_source and all(type(x) is int and 0 <= x < 256 for x in data):
            return list(data)
        return [item(k, x) for k, x in enumerate(data)]
    if isinstance(data, str):
        return _check_text(data, location)
    if isinstance(data, int) and not -(2**63) <= data < 2**63:
        raise _InvalidJson(_TOO_WIDE, location)
    if not (isinstance(data, int | None) or (isinstance(data, float) and math.isfinite(data))):
        raise _InvalidJson(f"JSON cannot represent {data!r:.60}", location)
    return data


def _check_text(text: str, location: Sequence[int | str]) -> str:
    """Reject lone surrogates, which JSON can escape but UTF-8 cannot encode."""
    if not text.isascii():
        surrogate = re.search(r"[\ud800-\udfff]", text)
        if surrogate:
            raise _InvalidJson(f"{surrogate[0]!r} is half of a surrogate pair", location)
    return text


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Describe a syntax error. Python versions report a trailing comma at different positions."""

    def location_of(position: int) -> str:
        found = json.JSONDecodeError("", error.doc, position)
        return f"line {found.lineno}, column {found.colno}"

    text, at = error.doc, error.pos
    if text.startswith(("//", "/*", "#"), at):
        return f'{location_of(at)}: JSON has no comments: remove this one, or move it to "notes"'
    comma = at if text.startswith(",", at) else len(text[:at].rstrip()) - 1
    end = len(text) - len(text[comma + 1 :].lstrip())
    if text.startswith(",", comma) and text.startswith(("}", "]"), end):
        return (
            f"{location_of(comma)}: remove this trailing comma, "
            f"before the {text[end]} at {location_of(end)}"
        )
    return f"{location_of(at)}: {error.msg.removesuffix(' at').removesuffix(' starting')}"


def _path(location: Sequence[int | str]) -> str:
    parts = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in location)
    return "".join(parts).removeprefix(".")


def _message(error: Any) -> str:
    if error["type"] == "missing":
        key = error["loc"][-1]
        near = closest_names(key, error["input"], 0.8)
        return f"the key {key!r} is missing" + "".join(f", but there is {x!r}" for x in near)
    if error["type"] == "too_long":
        return f"expected at most {error['ctx']['max_length']:,} items, not {len(error['input']):,}"
    wanted = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return f"{wanted.replace('Input', 'the value', 1)}, but is {json.dumps(error['input']):.60}"
