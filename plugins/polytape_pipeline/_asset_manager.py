"""A reference-counted LRU cache of loaded assets."""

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
from polytape_pipeline._errors import AssetError, is_integer, suggestion, unknown_name
from polytape_pipeline._events import ASSET_KINDS, Events, Listener
from polytape_pipeline._ports import check_dtype


@dataclass(eq=False)
class _Entry:
    contents: Contents
    stays_cached: bool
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
    """A reference to loaded assets, which keeps them from being evicted until it is closed.

    `AssetManager.load` and `AssetManager.per_call` return one. It is a context manager.
    """

    def __init__(self, manager: AssetManager) -> None:
        self._manager, self._entries = manager, list[tuple[str, _Entry]]()

    def close(self) -> None:
        """Release the assets. Calling this again does nothing.

        An asset with no references left is evicted, unless it was declared with `cache`.
        """
        with self._manager._lock:
            entries, self._entries = self._entries, []
            for name, entry in entries:
                self._manager._release(name, entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AssetManager:
    """A reference-counted cache of assets, which several pipelines can share.

    When the last `Hold` on an asset is closed, the asset is evicted unless it has `cache` set. When
    the cache exceeds `limit`, unreferenced assets are evicted, least recently used first.

    Args:
        limit: The host memory limit in bytes, or 0 for no limit. Assets that are tensors live on
            their device and do not count.

    Example:
        >>> from polytape_pipeline import AssetManager
        >>> manager = AssetManager()
        >>> with manager.per_call({"table": np.float32([1, 2]).tobytes()}):
        ...     manager.tensor("table").tolist()
        [1.0, 2.0]
        >>> manager.names()
        []
    """

    def __init__(self, limit: int = 4096 << 20) -> None:
        self._lock, self._events = threading.RLock(), Events(None, ASSET_KINDS)
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._declared: dict[str, Asset] = {}
        self.limit = limit

    @property
    def limit(self) -> int:
        """The host memory limit in bytes. Lowering it evicts assets immediately."""
        return self._limit

    @limit.setter
    def limit(self, nbytes: int) -> None:
        if not is_integer(nbytes):
            raise pt.DTypeError(f"limit must be an integer number of bytes, not {nbytes!r:.60}")
        with self._lock:
            self._limit = nbytes
            self._evict_to_limit()

    @property
    def nbytes(self) -> int:
        """The host memory used by all cached assets, in bytes."""
        with self._lock:
            return sum(entry.nbytes for entry in self._entries.values())

    def names(self) -> list[str]:
        """Return the names of the cached assets, least recently used first."""
        with self._lock:
            return list(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def holders(self, name: str) -> int:
        """Return an asset's reference count, which is 0 if it is not loaded."""
        entry = self._entries.get(name)
        return entry.holders if entry else 0

    def on(self, kinds: str | Sequence[str], listener: Listener) -> Callable[[], None]:
        """Subscribe to events, and return a function that unsubscribes.

        Args:
            kinds: One or more of `"loaded"`, `"failed"`, `"released"` and `"evicted"`, or `"*"` for
                all of them.
            listener: Called with each `Event`, whose `asset` is the asset's name.
        """
        return self._events.on(kinds, listener)

    def load(self, *assets: Asset | str) -> Hold:
        """Load assets that are not cached yet, and return a reference to all of them.

        Args:
            *assets: `Asset` objects, or names that a stage or a network has declared. An optional
                asset that fails to load is skipped.

        Raises:
            AssetError: If a required asset fails to load. No reference is kept in that case.
        """
        return self._load([self._asset(x) for x in assets])

    def per_call(self, assets: Mapping[str, Contents | Asset], *, promote: bool = False) -> Hold:
        """Add temporary assets, and return a reference whose `close` removes them again.

        Args:
            assets: The data by name.
            promote: Keep the assets in the cache after the reference is closed.

        Raises:
            AssetError: If one of the names is still referenced. Nothing is added in that case.
        """
        declared = [
            dataclasses.replace(x, name=name) if isinstance(x, Asset) else Asset(name, x)
            for name, x in assets.items()
        ]
        found = [
            (asset.name, _Entry(self._fetch(asset, raised=True), promote)) for asset in declared
        ]
        with self._lock:
            if held := [name for name in assets if self.holders(name)]:
                raise AssetError(
                    f"the asset {held[0]!r} is held and cannot be replaced: close its Hold first"
                )
            hold = Hold(self)
            for name, entry in found:
                self._add(name, entry, hold)
            self._evict_to_limit()
            return hold

    def remove(self, *names: str) -> None:
        """Evict the named assets, or all assets, even if they are still referenced."""
        with self._lock:
            for name in names or self.names():
                if self._entries.pop(name, None) is not None:
                    self._events.emit("evicted", asset=name)

    def bytes(self, name: str) -> bytes:
        """Return the raw bytes of a loaded asset. Text is encoded as UTF-8."""
        contents = self._entry(name).contents
        if isinstance(contents, str):
            return contents.encode()
        return contents if isinstance(contents, bytes) else np.asarray(contents).tobytes()

    def text(self, name: str) -> str:
        """Decode a loaded asset as UTF-8, dropping any byte-order mark."""
        try:
            return self.bytes(name).decode("utf-8-sig")
        except UnicodeError as error:
            raise AssetError(f"the asset {name!r} is not UTF-8 text: {error}") from None

    def config(self, name: str) -> dict[str, Any]:
        """Parse a loaded asset as a JSON object."""
        try:
            found = json.loads(self.bytes(name))
        except (ValueError, RecursionError) as error:
            raise AssetError(f"the asset {name!r} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise AssetError(f"the asset {name!r} is valid JSON, but not an object")
        return found

    def tensor(
        self, name: str, dtype: Any = None, shape: Any = None, *, device: pt.Engine | None = None
    ) -> pt.Tensor:
        """Return a loaded asset as a tensor. It is uploaded once for each device and dtype.

        Args:
            name: The asset. Bytes are read as an `.npy` file if they have its header, and as a flat
                array of `dtype` otherwise.
            dtype: The tensor's dtype. Raw bytes are float32 by default.
            shape: A shape to reshape the tensor to.
            device: The engine to upload to, by default the current one.

        Raises:
            AssetError: If the data is malformed, or an integer `dtype` cannot hold its values.
        """
        entry, dtype = self._entry(name), None if dtype is None else check_dtype(dtype)
        engine = device or pt.current_engine()
        if (found := entry.tensors.get((engine, dtype))) is None:
            data: Any = entry.contents
            if isinstance(data, bytes) and data.startswith(np.lib.format.MAGIC_PREFIX):
                try:
                    data = _from_npy(data)
                except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
                    raise AssetError(
                        f"the asset {name!r} is not a valid .npy file: {error}"
                    ) from None
            elif isinstance(data, str | bytes):
                data, wanted = self.bytes(name), pt.float32 if dtype is None else dtype
                if len(data) % wanted.itemsize:
                    raise AssetError(
                        f"the asset {name!r} has {len(data)} bytes, which is not a whole number "
                        f"of {wanted} values"
                    )
                data = np.frombuffer(data, wanted)
            if dtype is not None and dtype.kind in "biu" and not _fits(np.asarray(data), dtype):
                raise AssetError(f"the asset {name!r} has values that {dtype} cannot hold")
            found = entry.tensors[engine, dtype] = pt.asarray(data, dtype=dtype, device=engine)
        return (found if shape is None else found.reshape(shape)).detach()

    def _asset(self, asset: Asset | str) -> Asset:
        if isinstance(asset, Asset):
            return asset
        if asset not in self._declared and asset not in self:
            known = [*self._declared, *self.names()]
            raise pt.UnknownNameError(unknown_name("asset", asset, known))
        return self._declared.get(asset) or Asset(asset, cache=False)

    def _declare(self, assets: Iterable[Asset]) -> None:
        self._declared |= {asset.name: asset for asset in assets}

    def _load(self, assets: Iterable[Asset], *, reload: bool = False) -> Hold:
        """Load assets. With `reload`, one that has a source replaces the cached data."""
        hold = Hold(self)
        for asset in assets:
            has_source = any(x is not None for x in (asset.data, asset.path, asset.url))
            if not (reload and has_source) and self._hold_cached(asset, hold):
                continue
            try:
                entry = _Entry(self._fetch(asset, raised=asset.required), asset._stays_cached)
            except AssetError:
                if asset.required:
                    hold.close()
                    raise
                continue
            with self._lock:
                # Keep the existing references.
                if (old := self._entries.get(asset.name)) is not None:
                    old.contents, old.nbytes, old.tensors = entry.contents, entry.nbytes, {}
                    old.stays_cached, entry = old.stays_cached or entry.stays_cached, old
                self._add(asset.name, entry, hold)
                self._evict_to_limit()
        return hold

    def _hold_cached(self, asset: Asset, hold: Hold) -> bool:
        with self._lock:
            if asset.name not in self:
                return False
            entry = self._entry(asset.name)
            entry.holders, entry.stays_cached = (
                entry.holders + 1,
                entry.stays_cached or asset._stays_cached,
            )
            hold._entries.append((asset.name, entry))
            return True

    def _fetch(self, asset: Asset, *, raised: bool) -> Contents:
        try:
            return asset._fetch()
        except AssetError as cause:
            error = AssetError(f"the asset {asset.name!r} failed to load: {cause}")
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
                    f"the asset {name!r} is not loaded; {advice or suggestion(name, self._entries)}"
                )
            self._entries.move_to_end(name)
            return self._entries[name]

    def _release(self, name: str, entry: _Entry) -> None:
        entry.holders -= 1
        if entry.holders or self._entries.get(name) is not entry:
            return
        if entry.stays_cached:
            self._events.emit("released", asset=name)
            self._evict_to_limit()
        else:
            self.remove(name)

    def _evict_to_limit(self) -> None:
        excess = self.nbytes - self._limit if self._limit > 0 else 0
        if excess <= 0:
            return
        for name, entry in list(self._entries.items()):
            if excess > 0 and entry.nbytes and not entry.holders:
                excess -= entry.nbytes
                self.remove(name)


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype == dtype or np.array_equal(array.astype(dtype), array)


def _from_npy(data: bytes) -> np.ndarray:
    """Parse an `.npy` file without `np.load`, which allocates the shape that the header claims."""
    file, npy = io.BytesIO(data), np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    count = math.prod(shape)
    if count < 0 or count * max(dtype.itemsize, 1) > len(data) - file.tell():
        raise ValueError(f"the data is too short for {dtype} of shape {shape}")
    found = np.frombuffer(data, dtype, count, file.tell())
    return found.reshape(shape, order="F" if is_fortran else "C")
