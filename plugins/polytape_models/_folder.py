"""Access to a model's files, in a local folder or Hugging Face's cache, and to its settings."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import polytape as pt
from polytape.plugin import import_extra

Source = str | os.PathLike[str]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SETTINGS_FILES = (
    "config",
    "generation_config",
    "preprocessor_config",
    "processor_config",
    "adapter_config",
)
_REQUIRED: Any = object()
_MAX_INT = 2**31 - 1  # Positions and tokens are int32.
_EXPECTED_TEXT = {int: "a positive integer below 2**31", float: "a number"}


class ModelError(pt.PolytapeError, ValueError):
    """A model's files are missing, damaged or inconsistent, or use an unsupported feature.

    The message names the file or the setting.
    """


def import_optional(name: str) -> Any:
    """Import a module that the `models` extra provides."""
    return import_extra(name, "models")


class Folder:
    """A model's folder. For a model on the hub, it starts with only the settings files."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise pt.DTypeError(f"a model must be given as a name or a folder, not as {source!r}")
        self.name, self.path = os.fspath(source), Path(os.path.expanduser(source)).absolute()
        self._revision: str | None = None
        if self.path.is_file():
            raise ModelError(f"{self} is a file: give the folder with the model's config.json")
        self._on_hub = not (self.name and self.path.is_dir())
        if self._on_hub and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise ModelError(f"there is no folder {self.name!r}")
        self.fetch(*(f"{name}.json" for name in _SETTINGS_FILES))

    def __str__(self) -> str:
        return self.name

    @property
    def source(self) -> Source:
        """The name or path that opens this folder again, from any working directory."""
        return self.name if self._on_hub else self.path

    def fetch(self, *files: str) -> None:
        """Download those of the files that exist on the hub and are not cached."""
        if not self._on_hub:
            return
        hub, bar = import_optional("huggingface_hub"), import_optional("huggingface_hub.utils").tqdm
        # Delay the progress bar, so that cached files do not show one.
        delayed_bar = type(
            "Bar", (bar,), {"__init__": functools.partialmethod(bar.__init__, delay=1)}
        )
        try:
            found = hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=list(files),
                tqdm_class=delayed_bar,
            )
        except Exception as error:  # The client also lets errors of its HTTP library through.
            reason = " ".join(str(error).split())
            raise ModelError(
                f"{self} is not a folder, and cannot be fetched from Hugging Face: {reason}"
            ) from None
        # A snapshot's folder is named after its commit, and all files must be of one commit.
        self.path = Path(found)
        self._revision = self.path.name

    def has(self, file: str) -> bool:
        return os.path.isfile(self.path / file)

    def text(self, file: str) -> str:
        try:
            return (self.path / file).read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise ModelError(f"{self}/{file} is not UTF-8: {error}. Save it as UTF-8") from None

    def settings(self, file: str, *, optional: bool = False) -> Settings:
        where = f"{self}/{file}"
        if not self.has(file):
            if optional:
                return Settings({}, where)
            raise ModelError(f"{self} has no {file}")
        try:
            values = json.loads((self.path / file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{where} is truncated or damaged: {error}") from None
        return Settings(values, where)


class Settings:
    """A JSON object whose values are validated as they are read. Null counts as missing."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise ModelError(f"{where} must hold a JSON object, not {values!r:.40}")
        self.values: Mapping[str, Any] = values
        self.where = where

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Return a value of type `kind`. An int must be a positive int32, and a float finite."""
        if key not in self:
            if default is _REQUIRED:
                raise ModelError(f"{self.where} lacks {key!r}")
            return default
        return self._checked(key, self.values[key], kind)

    def get_list(
        self, key: str, kind: type, count: int | None = None, default: Any = _REQUIRED
    ) -> Any:
        items = self.get(key, list, default)
        if count not in (None, len(items)):
            raise ModelError(f"{self.where}: {key!r} must have {count} values, not {items}")
        return tuple(self._checked(key, item, kind) for item in items)

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, dict, {}), f"{self.where}: {key}")

    def choice(self, key: str, choices: Collection[Any]) -> Any:
        """Return a value that must be one of the supported `choices`. The first is the default."""
        value = self.values[key] if key in self else next(iter(choices))
        if value not in list(choices):
            known = ", ".join(json.dumps(choice) for choice in choices)
            raise ModelError(
                f"{self.where}: {key!r} is {json.dumps(value):.80}, but Polytape supports only "
                f"{known}"
            )
        return next(choice for choice in choices if choice == value)  # Turns 3.0 into 3.

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
        out_of_range = kind is int and isinstance(value, int) and not 0 < value <= _MAX_INT
        if kind is float or type(value) is not kind or out_of_range:
            wanted = _EXPECTED_TEXT.get(kind, f"a {kind.__name__}")
            raise ModelError(f"{self.where}: {key!r} must be {wanted}, not {value!r:.40}")
        return value
