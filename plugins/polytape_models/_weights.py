"""A model's safetensors files, whose tensors are read one at a time. Nothing else is opened."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import safetensors

import polytape as pt
from polytape import nn
from polytape_models._folder import Folder, ModelError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"F32", "F16", "BF16", "F64"}
_SHOWN = 4
_FEW_WEIGHTS = 1 << 20
# What has been read stays in memory until its file is closed, and opening one reads all its header.
_MAPPED_BYTES, _OPEN_FILES = 16 << 20, 16


class Place(NamedTuple):
    """Where in a module a stored tensor belongs, and whether its axes are swapped in the file."""

    key: str
    transposed: bool = False


class Plan(NamedTuple):
    """A module that is not built yet. It has so many `layers`, and at least so many `weights`."""

    build: Callable[[], nn.Module]
    place: Callable[[str], Place | None]
    layers: int
    weights: int


class _Entry(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    transposed: bool


class Weights:
    """The stored tensors by the module's keys. `place` gives None for one that is not needed."""

    def __init__(self, folder: Folder, place: Callable[[str], Place | None]) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        self._stack, self._opened, self._mapped = ExitStack(), dict[str, Any](), 0
        for file in _files(folder):
            with closing(self):
                for name in (stored := self._open(file)).offset_keys():
                    if (found := place(name)) is None:
                        continue
                    if found.key in self._entries:
                        raise ModelError(f"{folder} holds {found.key} twice, once in {file}")
                    part = stored.get_slice(name)
                    self._entries[found.key] = _Entry(
                        file, name, part.get_dtype(), tuple(part.get_shape()), found.transposed
                    )

    def close(self) -> None:
        self._stack.close()
        self._opened.clear()
        self._mapped = 0

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            with (self._folder.path / file).open("rb") as raw:
                if raw.read(64).startswith(b"version https://git-lfs"):
                    raise ModelError(
                        f"{self._folder}/{file} is a Git LFS pointer: run git lfs pull"
                    )
            try:
                stored = safetensors.safe_open(self._folder.path / file, framework="np")
            except safetensors.SafetensorError as error:
                raise ModelError(
                    f"{self._folder}/{file} is truncated, damaged or no safetensors file: {error}"
                ) from None
            self._opened[file] = self._stack.enter_context(stored)
        return self._opened[file]

    def check_size(self, plan: Plan) -> None:
        """Building costs time and memory. A smaller misfit is left to `check`, which names it."""
        stored = sum(math.prod(entry.shape) for entry in self._entries.values())
        if plan.weights > 2 * stored + _FEW_WEIGHTS:
            raise ModelError(
                f"the weights of {self._folder} do not fit its config.json, which describes at "
                f"least {plan.weights:,}: there are {stored:,}"
            )

    def drop_copy(self, key: str, original: str) -> None:
        """Of two weights that the settings tie, keep one, under the original's key."""
        if key not in self._entries:
            return
        if original in self._entries and not np.array_equal(self.read(key), self.read(original)):
            raise ModelError(
                f"{self._folder}: config.json ties {key} to {original}, and the stored ones "
                "differ: set tie_word_embeddings to false"
            )
        self._entries.setdefault(original, self._entries.pop(key))

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """That these are just the tensors there are, all floats and of these shapes."""
        own, wrong = self._entries, []
        for key, entry in own.items():
            shape = shapes.get(key, ())[:: -1 if entry.transposed else 1]
            if key in shapes and (entry.shape != shape or entry.dtype not in _FLOATS):
                wrong.append(f"{entry.name} is {entry.dtype} {entry.shape}, not floats of {shape}")
        faults = {
            "missing": [key for key in shapes if key not in own],
            "not expected": [entry.name for key, entry in own.items() if key not in shapes],
            "mismatched": wrong,
        }
        if words := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
            raise ModelError(
                f"the weights of {self._folder} do not fit its config.json; {'; '.join(words)}"
            )

    def read(self, key: str) -> np.ndarray:
        entry = self._entries[key]
        if entry.dtype not in _FLOATS:
            raise ModelError(f"{self._folder}: {entry.name} is {entry.dtype}, and not floats")
        if entry.dtype == "BF16":
            np.dtype(pt.bfloat16)  # From then on, NumPy knows it by its name.
        array = self._open(entry.file).get_tensor(entry.name)
        self._mapped += array.nbytes
        if self._mapped > _MAPPED_BYTES or len(self._opened) > _OPEN_FILES:
            self.close()
        return array.T if entry.transposed else array


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)


def _files(folder: Folder) -> list[str]:
    folder.fetch(_SINGLE, _INDEX)
    if folder.has(_SINGLE):
        return [_SINGLE]
    if not folder.has(_INDEX):
        raise ModelError(
            f"{folder} has no {_SINGLE}, and no {_INDEX}. A pickle, such as pytorch_model.bin, "
            "can run code and is never loaded: convert it to safetensors"
        )
    index = folder.settings(_INDEX).section("weight_map")
    shards = sorted({index.get(name, str) for name in index.values})
    for shard in shards:
        if set(shard) & set("/\\:*?[") or not shard.endswith(".safetensors"):
            raise ModelError(f"{index.where} names {shard!r}, which is no safetensors file by it")
    folder.fetch(*shards)
    if missing := [shard for shard in shards if not folder.has(shard)]:
        raise ModelError(f"{folder} lacks {_some(missing)}, of the files that its index names")
    return shards
