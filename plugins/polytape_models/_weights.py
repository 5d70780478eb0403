"""Reads a model's safetensors files, one tensor at a time. No other format is opened."""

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
_SIZE_SLACK = 1 << 20
# Pages that were read stay in memory until their file is closed, but reopening a file parses its
# whole header again. So files are closed only beyond these limits.
_MAX_MAPPED_BYTES, _MAX_OPEN_FILES = 16 << 20, 16


class WeightKey(NamedTuple):
    """A stored tensor's key in the module, and whether the file holds it transposed."""

    key: str
    transposed: bool = False


class ModelPlan(NamedTuple):
    """How to build a module, with its number of `layers` and a lower bound on its `weights`."""

    build: Callable[[], nn.Module]
    map_key: Callable[[str], WeightKey | None]
    layers: int
    weights: int


class _Entry(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    transposed: bool


class Weights:
    """The stored tensors, by the module's keys. `map_key` returns None for a tensor to skip."""

    def __init__(self, folder: Folder, map_key: Callable[[str], WeightKey | None]) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        self._stack, self._opened, self._mapped = ExitStack(), dict[str, Any](), 0
        for file in _files(folder):
            with closing(self):
                stored = self._open(file)
                for name in stored.offset_keys():
                    if (found := map_key(name)) is None:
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
                    f"{self._folder}/{file} is truncated, damaged or not a safetensors file: "
                    f"{error}"
                ) from None
            self._opened[file] = self._stack.enter_context(stored)
        return self._opened[file]

    def check_size(self, plan: ModelPlan) -> None:
        """Reject a config far larger than the files, before building the module takes memory.

        Smaller mismatches are left to `check`, which can name the tensors.
        """
        stored = sum(math.prod(entry.shape) for entry in self._entries.values())
        if plan.weights > 2 * stored + _SIZE_SLACK:
            raise ModelError(
                f"the weights of {self._folder} do not fit its config.json, which describes at "
                f"least {plan.weights:,} weights: the files hold {stored:,}"
            )

    def drop_tied_copy(self, key: str, original: str) -> None:
        """Keep only one of two tied weights, under the key `original`."""
        if key not in self._entries:
            return
        if original in self._entries and not np.array_equal(self.read(key), self.read(original)):
            raise ModelError(
                f"{self._folder}: config.json ties {key} to {original}, and the stored ones "
                "differ: set tie_word_embeddings to false"
            )
        self._entries.setdefault(original, self._entries.pop(key))

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise unless the files hold exactly these tensors, as floats of these shapes."""
        entries, wrong = self._entries, []
        for key, entry in entries.items():
            shape = shapes.get(key, ())[:: -1 if entry.transposed else 1]
            if key in shapes and (entry.shape != shape or entry.dtype not in _FLOATS):
                wrong.append(f"{entry.name} is {entry.dtype} {entry.shape}, not floats of {shape}")
        problems = {
            "missing": [key for key in shapes if key not in entries],
            "not expected": [entry.name for key, entry in entries.items() if key not in shapes],
            "mismatched": wrong,
        }
        details = [f"{kind}: {_abbreviate(names)}" for kind, names in problems.items() if names]
        if details:
            raise ModelError(
                f"the weights of {self._folder} do not fit its config.json; {'; '.join(details)}"
            )

    def read(self, key: str) -> np.ndarray:
        entry = self._entries[key]
        if entry.dtype not in _FLOATS:
            raise ModelError(f"{self._folder}: {entry.name} is {entry.dtype}, not a float dtype")
        if entry.dtype == "BF16":
            np.dtype(pt.bfloat16)  # Registers the name with NumPy.
        array = self._open(entry.file).get_tensor(entry.name)
        self._mapped += array.nbytes
        if self._mapped > _MAX_MAPPED_BYTES or len(self._opened) > _MAX_OPEN_FILES:
            self.close()
        return array.T if entry.transposed else array


def _abbreviate(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    return f"{shown} and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown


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
            raise ModelError(
                f"{index.where} names {shard!r}, which is not a safetensors file in the same folder"
            )
    folder.fetch(*shards)
    if missing := [shard for shard in shards if not folder.has(shard)]:
        raise ModelError(f"{folder} lacks {_abbreviate(missing)}, which its index lists")
    return shards
