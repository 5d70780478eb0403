"""Reads a file or a dict into the schema's objects."""

from __future__ import annotations

import difflib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic

import polytape as pt
from polytape_pipeline._errors import hint
from polytape_pipeline._json import schema
from polytape_pipeline._json.report import Report

M = TypeVar("M", bound=schema.Model)
Document = str | os.PathLike[str] | Mapping[str, Any]
DEEPEST = 64
_PATCH_OPS = ("set_param", "add_operation", "replace_stage")


class _Refused(ValueError):
    """What JSON cannot hold, and where."""


def name_of(document: Document, what: str) -> str:
    return what if isinstance(document, Mapping) else os.fspath(document)


def read(document: Document, model: type[M], report: Report) -> M | None:
    """None if the report has got an error. Unknown keys are warnings."""
    if not isinstance(document, str | os.PathLike | Mapping):
        raise pt.DTypeError(f"it takes a path or a dict, not {document!r:.60}")
    if isinstance(document, str) and document.lstrip().startswith("{"):
        raise pt.ArgumentError("it takes a path or a dict, and got JSON text: see json.loads")
    data = document if isinstance(document, Mapping) else Path(document).read_bytes()
    try:
        found = _plain(data if isinstance(data, Mapping) else json.loads(data), "", 0)
    except _Refused as error:
        report._error("JSON_INVALID", *error.args)
    except json.JSONDecodeError as error:
        report._error("JSON_INVALID", "", _explained(error))
    except (ValueError, RecursionError) as error:
        advice = ": save it as UTF-8" * isinstance(error, UnicodeError)
        report._error("JSON_INVALID", "", f"{error}{advice}")
    else:
        return _typed(found, model, report)
    return None


def _typed(data: Any, model: type[M], report: Report) -> M | None:
    version = data.get("schema_version") if isinstance(data, dict) else None
    if model is schema.Network and type(version) is int and version != 1:
        message = f"the only schema_version is 1, and this is {version}"
        report._error("UNSUPPORTED_SCHEMA_VERSION", "schema_version", message)
    try:
        found = model.model_validate(data)
    except pydantic.ValidationError as invalid:
        for error in invalid.errors():
            report._error("SCHEMA_INVALID", _path(error["loc"]), _message(error))
        return None
    for path, key, known in found.unknown_keys(""):
        report._warn("KEY_UNKNOWN", path, f"{key!r} is ignored; {hint(key, known)}")
    return found


def _plain(data: Any, path: str, depth: int) -> Any:
    """A copy in JSON's own types."""
    if depth > DEEPEST:
        raise _Refused(path, f"it nests deeper than {DEEPEST}")
    if isinstance(data, np.generic | np.ndarray):
        data = data.tolist()
    if isinstance(data, Mapping):
        dot = "." * bool(path)
        return {str(k): _plain(x, f"{path}{dot}{k}", depth + 1) for k, x in data.items()}
    if isinstance(data, list | tuple):
        if all(type(x) is int and 0 <= x < 256 for x in data):  # Such as an asset's bytes.
            return list(data)
        return [_plain(x, f"{path}[{k}]", depth + 1) for k, x in enumerate(data)]
    if isinstance(data, int) and not -(2**63) <= data < 2**63:
        raise _Refused(path, "the integer does not fit in 64 bits")
    if not isinstance(data, str | int | None) and not (
        isinstance(data, float) and math.isfinite(data)
    ):
        raise _Refused(path, f"JSON cannot hold {data!r:.60}")
    return data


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
    parts = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in location if x not in _PATCH_OPS)
    return "".join(parts).removeprefix(".")


def _message(error: Any) -> str:
    if error["type"] == "missing":
        near = difflib.get_close_matches(key := error["loc"][-1], list(error["input"]), 1, 0.8)
        return f"the key {key!r} is missing" + "".join(f", and there is {x!r}" for x in near)
    wanted = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return f"{wanted.replace('Input', 'it', 1)}, and is {json.dumps(error['input']):.60}"
