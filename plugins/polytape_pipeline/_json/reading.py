"""Reads a file or a dict into the schema's objects."""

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
from polytape_pipeline._errors import hint, nearest
from polytape_pipeline._json import schema
from polytape_pipeline._json.report import MOST_ISSUES, Full, Report

M = TypeVar("M", bound=schema.Model)
Document = str | os.PathLike[str] | Mapping[str, Any]
MOST_BYTES = 32 << 20
MOST_VALUES = 1_000_000  # An asset's list of bytes is one.
DEEPEST = 64
_TOO_MANY = f"it has more than {MOST_VALUES:,} values"
_TOO_DEEP = f"it nests deeper than {DEEPEST}"
_TOO_WIDE = "an integer does not fit in 64 bits"
_PATCH_OPS = ("set_param", "add_operation", "replace_stage")


class _Refused(Exception):
    """What is no JSON or is past a limit, and where."""

    def __init__(self, message: str, location: Sequence[int | str] = ()) -> None:
        super().__init__(message)
        self.location = location


def name_of(document: Document, what: str) -> str:
    return what if isinstance(document, Mapping) else os.fspath(document)


def read(document: Document, model: type[M], report: Report) -> M | None:
    """None if the report has got an error. Unknown keys are warnings."""
    if not isinstance(document, str | os.PathLike | Mapping):
        raise pt.DTypeError(f"it takes a path or a dict, not {document!r:.60}")
    if isinstance(document, str) and document.lstrip().startswith("{"):
        raise pt.ArgumentError("it takes a path or a dict, and got JSON text: see json.loads")
    try:
        data = document if isinstance(document, Mapping) else _loaded(Path(document))
        found = _plain(data, [], itertools.count(1))
    except _Refused as error:
        report._error("JSON_INVALID", _path(error.location), str(error))
        return None
    with suppress(Full):
        return _typed(found, model, report)
    return None


def size_problem(data: bytes) -> str | None:
    """Why a file is refused unread. Lists and objects cost the most, so brackets are counted."""
    if len(data) > MOST_BYTES:
        return f"it has more than {MOST_BYTES:,} bytes: keep large assets in files of their own"
    return _TOO_MANY if data.count(b"[") + data.count(b"{") > MOST_VALUES else None


def _loaded(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if problem := size_problem(data):
        raise _Refused(problem)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise _Refused(_explained(error)) from None
    except UnicodeError as error:
        raise _Refused(f"{error}: save it as UTF-8") from None
    except ValueError:  # Python reads no integer of thousands of digits.
        raise _Refused(_TOO_WIDE) from None
    except RecursionError:
        raise _Refused(_TOO_DEEP) from None


def _typed(data: Any, model: type[M], report: Report) -> M | None:
    version = data.get("schema_version") if isinstance(data, dict) else None
    if model is schema.Network and type(version) is int and version != 1:
        message = f"the only schema_version is 1, and this is {version}"
        report._error("UNSUPPORTED_SCHEMA_VERSION", "schema_version", message)
    try:
        found = model.model_validate(data, context=schema.Patience())
    except pydantic.ValidationError as invalid:
        for error in invalid.errors(include_url=False):
            location = [x for x in error["loc"] if x not in _PATCH_OPS]
            report._error("SCHEMA_INVALID", _path(location), _message(error))
        return None
    for path, key, known in itertools.islice(found.unknown_keys(""), MOST_ISSUES):
        report._warn("KEY_UNKNOWN", path, f"{key!r} is ignored; {hint(key, known)}")
    return found


def _plain(data: Any, location: list[int | str], values: Iterator[int]) -> Any:
    """A copy in JSON's own types. `values` counts them."""

    def item(key: int | str, x: Any) -> Any:
        return _plain(x, [*location, key], values)

    if len(location) > DEEPEST:
        raise _Refused(_TOO_DEEP, location)
    if next(values) > MOST_VALUES:
        raise _Refused(_TOO_MANY)
    if isinstance(data, np.generic | np.ndarray):
        data = data.tolist()
    if isinstance(data, Mapping):
        return {_text(str(key), location): item(str(key), x) for key, x in data.items()}
    if isinstance(data, list | tuple):
        is_source = location[-2:] in (["source", "bytes"], ["source", "data"])
        if is_source and all(type(x) is int and 0 <= x < 256 for x in data):
            return list(data)
        return [item(k, x) for k, x in enumerate(data)]
    if isinstance(data, str):
        return _text(data, location)
    if isinstance(data, int) and not -(2**63) <= data < 2**63:
        raise _Refused(_TOO_WIDE, location)
    if not (isinstance(data, int | None) or (isinstance(data, float) and math.isfinite(data))):
        raise _Refused(f"JSON cannot hold {data!r:.60}", location)
    return data


def _text(text: str, location: Sequence[int | str]) -> str:
    """JSON has escapes for what has no UTF-8, and so could not be shown, saved or compiled."""
    if not text.isascii() and (half := re.search(r"[\ud800-\udfff]", text)):
        raise _Refused(f"{half[0]!r} is half of a surrogate pair", location)
    return text


def _explained(error: json.JSONDecodeError) -> str:
    """Pythons differ in whether they point at a trailing comma or at what follows it."""

    def place(position: int) -> str:
        found = json.JSONDecodeError("", error.doc, position)
        return f"line {found.lineno}, column {found.colno}"

    text, at = error.doc, error.pos
    if text.startswith(("//", "/*", "#"), at):
        return f'{place(at)}: JSON has no comments: remove this one, or move it to "notes"'
    comma = at if text.startswith(",", at) else len(text[:at].rstrip()) - 1
    end = len(text) - len(text[comma + 1 :].lstrip())
    if text.startswith(",", comma) and text.startswith(("}", "]"), end):
        return f"{place(comma)}: remove this trailing comma, before the {text[end]} at {place(end)}"
    return f"{place(at)}: {error.msg.removesuffix(' at').removesuffix(' starting')}"


def _path(location: Sequence[int | str]) -> str:
    parts = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in location)
    return "".join(parts).removeprefix(".")


def _message(error: Any) -> str:
    if error["type"] == "missing":
        near = nearest(key := error["loc"][-1], error["input"], 0.8)
        return f"the key {key!r} is missing" + "".join(f", and there is {x!r}" for x in near)
    if error["type"] == "too_long":
        return f"it has at most {error['ctx']['max_length']:,} items, not {len(error['input']):,}"
    wanted = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return f"{wanted.replace('Input', 'it', 1)}, and is {json.dumps(error['input']):.60}"
