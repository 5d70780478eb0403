"""Keeps loaded assets, and counts who holds each."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import threading
import tokenize
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

import polytape as pt
from polytape_pipeline._asset import Asset, Contents
from polytape_pipeline._errors import AssetError, hint, is_integer, unknown
from polytape_pipeline._events import ASSET_KINDS, Events, Listener
from polytape_pipeline._ports import dtype_of


@dataclass(eq=False)
class _Entry:
    contents: Contents
    persists: bool
    holders: int = 0
    tensors: dict[object, pt.Tensor] = field(default_factory=dict)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        data = (
            self.contents.encode(errors="replace")
            if isinstance(self.contents, str)
            else self.contents
        )
        self.nbytes = len(data) if isinstance(data, bytes) else getattr(data, "nbytes", 0)


class Hold:
    """Holds assets until `close`, or the end of a `with` block. Closing twice does nothing."""

    def __init__(self, manager: AssetManager) -> None:
        self._manager, self._entries = manager, list[tuple[str, _Entry]]()

    def close(self) -> None:
        """An asset that nothing else holds then goes, unless it is cached."""
        with self._manager._lock:
            entries, self._entries = self._entries, []
            for name, entry in entries:
                self._manager._let_go(name, entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AssetManager:
    """Past `limit` bytes, the assets that nothing holds go, the least recently used first.

    A limit of 0 or less is none. A tensor is on its device, and counts for nothing.
    """

    def __init__(self, limit: int = 4096 << 20) -> None:
        self._lock, self._events = threading.RLock(), Events(None, ASSET_KINDS)
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._declared: dict[str, Asset] = {}
        self.limit = limit

    @property
    def limit(self) -> int:
        """In bytes. A lower one evicts at once."""
        return self._limit

    @limit.setter
    def limit(self, nbytes: int) -> None:
        if not is_integer(nbytes):
            raise pt.DTypeError(f"the limit is a number of bytes, not {nbytes!r:.60}")
        with self._lock:
            self._limit = nbytes
            self._trim()

    @property
    def nbytes(self) -> int:
        """The host memory of all that is cached."""
        with self._lock:
            return sum(entry.nbytes for entry in self._entries.values())

    def names(self) -> list[str]:
        """What is cached, from the least recently used on."""
        with self._lock:
            return list(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def holders(self, name: str) -> int:
        """How many holds it has, which is 0 too if it is not loaded."""
        entry = self._entries.get(name)
        return entry.holders if entry else 0

    def on(self, kinds: str | Sequence[str], listener: Listener) -> Callable[[], None]:
        """Call the listener for `loaded`, `failed`, `released` or `evicted`, or for `*`."""
        return self._events.on(kinds, listener)

    def load(self, *assets: Asset | str) -> Hold:
        """Hold each asset, or the one that a stage or a network declares by that name.

        What is cached is not read again. An optional asset that fails is left out, and after a
        required one that fails, none is held.
        """
        return self._load([self._asset(x) for x in assets])

    def per_call(self, assets: Mapping[str, Contents | Asset], *, promote: bool = False) -> Hold:
        """Add data under names that nothing holds. Unless it is promoted, it goes with the hold."""
        made = [
            dataclasses.replace(x, name=name) if isinstance(x, Asset) else Asset(name, x)
            for name, x in assets.items()
        ]
        found = [(asset.name, _Entry(self._fetched(asset, raised=True), promote)) for asset in made]
        with self._lock:
            if held := [name for name in assets if self.holders(name)]:
                raise AssetError(f"the asset {held[0]!r} is held, and cannot be replaced")
            hold = Hold(self)
            for name, entry in found:
                self._add(name, entry, hold)
            self._trim()
            return hold

    def remove(self, *names: str) -> None:
        """Evict these, or all, whoever holds them."""
        with self._lock:
            for name in names or self.names():
                if self._entries.pop(name, None) is not None:
                    self._events.emit("evicted", asset=name)

    def bytes(self, name: str) -> bytes:
        """A loaded asset as it is stored. Text gives its UTF-8."""
        contents = self._entry(name).contents
        if isinstance(contents, str):
            return contents.encode()
        return contents if isinstance(contents, bytes) else np.asarray(contents).tobytes()

    def text(self, name: str) -> str:
        """A loaded asset as UTF-8, without any byte-order mark."""
        try:
            return self.bytes(name).decode("utf-8-sig")
        except UnicodeError as error:
            raise AssetError(f"the asset {name!r} is no text in UTF-8: {error}") from None

    def config(self, name: str) -> dict[str, Any]:
        """A loaded asset that is a JSON object."""
        try:
            found = json.loads(self.bytes(name))
        except (ValueError, RecursionError) as error:
            raise AssetError(f"the asset {name!r} is no JSON: {error}") from None
        if not isinstance(found, dict):
            raise AssetError(f"the asset {name!r} is no JSON object")
        return found

    def tensor(
        self, name: str, dtype: Any = None, shape: Any = None, *, device: pt.Engine | None = None
    ) -> pt.Tensor:
        """It is uploaded once. Bytes are an .npy file, or else numbers of `dtype` or float32."""
        entry, dtype = self._entry(name), None if dtype is None else dtype_of(dtype)
        engine = device or pt.current_engine()
        if (found := entry.tensors.get((engine, dtype))) is None:
            data: Any = entry.contents
            if isinstance(data, bytes) and data.startswith(np.lib.format.MAGIC_PREFIX):
                try:
                    data = _from_npy(data)
                except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
                    raise AssetError(f"the asset {name!r} is no sound .npy file: {error}") from None
            elif isinstance(data, str | bytes):
                data, wanted = self.bytes(name), pt.float32 if dtype is None else dtype
                if len(data) % wanted.itemsize:
                    raise AssetError(
                        f"the asset {name!r} has {len(data)} bytes, and is no {wanted}"
                    )
                data = np.frombuffer(data, wanted)
            if dtype is not None and dtype.kind in "biu" and not _fits(np.asarray(data), dtype):
                raise AssetError(f"the asset {name!r} has values that {dtype} cannot hold")
            found = entry.tensors[engine, dtype] = pt.asarray(data, dtype=dtype, device=engine)
        return (found if shape is None else found.reshape(shape)).detach()

    def _asset(self, given: Asset | str) -> Asset:
        if isinstance(given, Asset):
            return given
        if given not in self._declared and given not in self:
            known = [*self._declared, *self.names()]
            raise pt.UnknownNameError(unknown("asset", given, known))
        return self._declared.get(given) or Asset(given, cache=False)

    def _declare(self, assets: Iterable[Asset]) -> None:
        self._declared |= {asset.name: asset for asset in assets}

    def _load(self, assets: Iterable[Asset], *, anew: bool = False) -> Hold:
        """With `anew`, an asset that has a source replaces the data under its name."""
        hold = Hold(self)
        for asset in assets:
            has_source = any(x is not None for x in (asset.data, asset.path, asset.url))
            if not (anew and has_source) and self._hold_cached(asset, hold):
                continue
            try:
                entry = _Entry(self._fetched(asset, raised=asset.required), asset._persists)
            except AssetError:
                if asset.required:
                    hold.close()
                    raise
                continue
            with self._lock:
                if (old := self._entries.get(asset.name)) is not None:  # Its holders go on.
                    old.contents, old.nbytes, old.tensors = entry.contents, entry.nbytes, {}
                    old.persists, entry = old.persists or entry.persists, old
                self._add(asset.name, entry, hold)
                self._trim()
        return hold

    def _hold_cached(self, asset: Asset, hold: Hold) -> bool:
        with self._lock:
            if asset.name not in self:
                return False
            entry = self._entry(asset.name)
            entry.holders, entry.persists = entry.holders + 1, entry.persists or asset._persists
            hold._entries.append((asset.name, entry))
            return True

    def _fetched(self, asset: Asset, *, raised: bool) -> Contents:
        try:
            return asset._fetch()
        except AssetError as cause:
            error = AssetError(f"the asset {asset.name!r} does not load: {cause}")
            self._events.emit("failed", asset=asset.name, error=error, raised=raised)
            raise error from cause.__cause__

    def _add(self, name: str, entry: _Entry, hold: Hold) -> None:
        self._entries.pop(name, None)
        self._entries[name] = entry
        entry.holders += 1
        hold._entries.append((name, entry))
        self._events.emit("loaded", asset=name)

    def _entry(self, name: str) -> _Entry:
        with self._lock:
            if name not in self._entries:
                advice = "start its pipeline, or load it" if name in self._declared else None
                raise pt.UnknownNameError(
                    f"the asset {name!r} is not loaded; {advice or hint(name, self._entries)}"
                )
            self._entries.move_to_end(name)
            return self._entries[name]

    def _let_go(self, name: str, entry: _Entry) -> None:
        entry.holders -= 1
        if entry.holders or self._entries.get(name) is not entry:
            return
        if entry.persists:
            self._events.emit("released", asset=name)
            self._trim()
        else:
            self.remove(name)

    def _trim(self) -> None:
        excess = self.nbytes - self._limit if self._limit > 0 else 0
        for name, entry in list(self._entries.items()) if excess > 0 else ():
            if excess > 0 and entry.nbytes and not entry.holders:
                excess -= entry.nbytes
                self.remove(name)


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype == dtype or np.array_equal(array.astype(dtype), array)


def _from_npy(data: bytes) -> np.ndarray:
    """`np.load` would first allocate whatever shape the header claims."""
    file, npy = io.BytesIO(data), np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if not 0 <= (count := math.prod(shape)) * max(dtype.itemsize, 1) <= len(data) - file.tell():
        raise ValueError(f"it is too short for {dtype} of {shape}")
    found = np.frombuffer(data, dtype, count, file.tell())
    return found.reshape(shape, order="F" if is_fortran else "C")
