"""Asset declarations, and fetching their data from files and URLs under an access policy."""

from __future__ import annotations

import io
import os
import urllib.parse
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import AssetError, check_choice, check_name

STRATEGIES = ("preload", "lazy", "per_call", "stream")
Contents = bytes | str | np.ndarray | pt.Tensor
_TIMEOUT = 30  # Socket timeout in seconds.
MAX_DOWNLOAD_BYTES = 4 << 30  # Bytes.
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class AccessPolicy:
    """The folders and hosts from which a JSON network may load assets."""

    folders: Sequence[Path] = ()
    hosts: Collection[str] = ()

    def check_path(self, path: Path) -> None:
        if not any(path.is_relative_to(folder) for folder in self.folders):
            raise AssetError(
                f"{path} is outside the network's folder: add its folder to allow_folders"
            )

    def check_url(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        if "@" in parts.netloc or not {parts.hostname, parts.netloc.lower()} & set(self.hosts):
            raise AssetError(
                f"the URL {url} is not allowed: add the host {parts.hostname!r} to allow_hosts"
            )


@dataclass(frozen=True, eq=False)
class Asset:
    """Named data that stages need, such as weights, a lookup table or a configuration.

    Give at most one of `data`, `path` and `url`. With none of them, the asset must already be
    cached under its name in the `AssetManager`.

    Attributes:
        name: The name under which the asset is loaded and read.
        data: Bytes, text, an array or a tensor. Mutable host data is copied.
        path: A regular file to read.
        url: An http or https URL, which must answer with status 200.
        required: Whether a failure to load raises `AssetError`. An optional asset is skipped.
        strategy: With `"preload"`, `Pipeline.start` loads the asset and holds it until the pipeline
            stops. With `"lazy"`, `"per_call"` or `"stream"`, you load it yourself.
        cache: Whether the data stays cached after its last reference is released. The default is
            true for `"preload"` and false otherwise.

    Example:
        >>> from polytape_pipeline import Asset, AssetManager
        >>> manager = AssetManager()
        >>> with manager.load(Asset("settings", '{"gain": 3}')):
        ...     manager.config("settings")
        {'gain': 3}
    """

    name: str
    data: Contents | None = field(default=None, repr=False)
    _: KW_ONLY
    path: str | os.PathLike[str] | None = None
    url: str | None = None
    required: bool = True
    strategy: str = "preload"
    cache: bool | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "an asset's name")
        check_choice(self.strategy, STRATEGIES, "an asset's strategy")
        if sum(x is not None for x in (self.data, self.path, self.url)) > 1:
            raise pt.ArgumentError(
                f"the asset {self.name!r} has several sources: give only one of data, path and url"
            )
        if self.data is not None:
            object.__setattr__(self, "data", _snapshot(self.data))

    @property
    def _stays_cached(self) -> bool:
        return self.strategy == "preload" if self.cache is None else self.cache

    def _has_same_source(self, other: Asset) -> bool:
        def source(asset: Asset) -> tuple[object, ...]:
            data = asset.data if isinstance(asset.data, str | bytes) else id(asset.data)
            return asset.path, asset.url, data

        return source(self) == source(other)

    def _fetch(self) -> Contents:
        return self._fetch_with_policy(None)

    def _fetch_with_policy(self, access: AccessPolicy | None) -> Contents:
        try:
            if self.path is not None:
                return _read(Path(self.path).resolve(), access)
            if self.url is not None:
                return _download(self.url, access)
        except AssetError:
            raise
        except (OSError, ValueError, RuntimeError) as error:  # A symlink loop raises RuntimeError.
            raise AssetError(str(error)) from error
        if self.data is None:
            raise AssetError("it has no source, and nothing is cached under its name")
        return self.data


@dataclass(frozen=True, eq=False)
class SandboxedAsset(Asset):
    """An asset of a JSON network, restricted by `access`. If `load_error` is set, loading fails."""

    access: AccessPolicy = field(default_factory=AccessPolicy, repr=False)
    load_error: str | None = None

    def _fetch(self) -> Contents:
        if self.load_error is not None:
            raise AssetError(self.load_error)
        return self._fetch_with_policy(self.access)


def _snapshot(data: Any) -> Contents:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if isinstance(data, np.ndarray):
        return data.copy()
    if not isinstance(data, str | pt.Tensor):
        raise pt.DTypeError(
            f"an asset's data must be bytes, text, an array or a tensor, not {data!r:.60}: pass a "
            "file as path="
        )
    return data if isinstance(data, str) else data.detach()


def _read(path: Path, access: AccessPolicy | None) -> bytes:
    if access is not None:
        access.check_path(path)
    if path.exists() and not path.is_file():  # Reading a pipe or a device may never finish.
        raise AssetError(f"{path} is not a regular file")
    return path.read_bytes()


def _download(url: str, access: AccessPolicy | None) -> bytes:
    import http.client  # These are slow to import.
    import urllib.request

    def check(url: str) -> None:
        if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
            raise AssetError(f"{url} is not an http or https URL")
        if access is not None:
            access.check_url(url)

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any, **named: Any) -> Any:
            check(arguments[-1])
            return super().redirect_request(*arguments, **named)

    check(url)
    try:
        with urllib.request.build_opener(Redirects).open(url, timeout=_TIMEOUT) as response:
            if response.status != 200:
                raise AssetError(f"{url} answered with status {response.status} instead of 200")
            return _read_body(response, url)
    except (OSError, http.client.HTTPException) as error:
        raise AssetError(f"cannot download {url}: {error!r}") from error


def _read_body(response: Any, url: str) -> bytes:
    """Read the body in chunks, because one `read` would allocate the length the server claims."""
    body = io.BytesIO()
    while body.tell() + (response.length or 0) <= MAX_DOWNLOAD_BYTES:
        if not body.write(response.read(_CHUNK_BYTES)):
            if response.length:
                raise AssetError(f"the download of {url} ended {response.length:,} bytes early")
            return body.getvalue()
    raise AssetError(
        f"{url} has more than {MAX_DOWNLOAD_BYTES:,} bytes: download it and use it as a file"
    )
