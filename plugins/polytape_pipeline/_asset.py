"""An asset: where its data comes from, and what a document may reach."""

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
from polytape_pipeline._errors import AssetError, name_of, one_of

STRATEGIES = ("preload", "lazy", "per_call", "stream")
Contents = bytes | str | np.ndarray | pt.Tensor
_TIMEOUT = 30  # Seconds in which a server must send something.
MOST_DOWNLOADED = 4 << 30  # Bytes.
_PIECE = 1 << 20


@dataclass(frozen=True)
class Access:
    """The folders and hosts that a document may read from."""

    folders: Sequence[Path] = ()
    hosts: Collection[str] = ()

    def check_path(self, path: Path) -> None:
        if not any(path.is_relative_to(folder) for folder in self.folders):
            raise AssetError(
                f"{path} is outside the network's folder: allow its own by allow_folders"
            )

    def check_url(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        if "@" in parts.netloc or not {parts.hostname, parts.netloc.lower()} & set(self.hosts):
            raise AssetError(f"{url} is refused: allow the host {parts.hostname!r} by allow_hosts")


@dataclass(frozen=True, eq=False)
class Asset:
    """Data by name: bytes, text, an array or a tensor, or what is at a `path` or a `url`.

    With none of these, it must be cached under its name already. A start loads one whose strategy
    is `preload`, and fails if it is `required` and does not load. With `cache`, which is the
    default for `preload`, it stays when nothing holds it.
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
        name_of(self.name, "an asset's name")
        one_of(self.strategy, STRATEGIES, "an asset's strategy")
        if sum(x is not None for x in (self.data, self.path, self.url)) > 1:
            raise pt.ArgumentError(
                f"the asset {self.name!r} has data, a path or a url, not several"
            )
        if self.data is not None:
            object.__setattr__(self, "data", _kept(self.data))

    @property
    def _persists(self) -> bool:
        return self.strategy == "preload" if self.cache is None else self.cache

    def _is_like(self, other: Asset) -> bool:
        sources = (
            (x.path, x.url, x.data if isinstance(x.data, str | bytes) else id(x.data))
            for x in (self, other)
        )
        return next(sources) == next(sources)

    def _fetch(self) -> Contents:
        return self._fetch_within(None)

    def _fetch_within(self, access: Access | None) -> Contents:
        try:
            if self.path is not None:
                return _read(Path(self.path).resolve(), access)
            if self.url is not None:
                return _download(self.url, access)
        except AssetError:
            raise
        except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
            raise AssetError(str(error)) from error
        if self.data is None:
            raise AssetError("it has no source, and nothing is cached under its name")
        return self.data


@dataclass(frozen=True, eq=False)
class Confined(Asset):
    """An asset of a document. One with a `problem` never loads."""

    access: Access = field(default_factory=Access, repr=False)
    problem: str | None = None

    def _fetch(self) -> Contents:
        if self.problem is not None:
            raise AssetError(self.problem)
        return self._fetch_within(self.access)


def _kept(data: Any) -> Contents:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if isinstance(data, np.ndarray):
        return data.copy()
    if not isinstance(data, str | pt.Tensor):
        raise pt.DTypeError(
            f"an asset's data is bytes, text, an array or a tensor, not {data!r:.60}: "
            "give a file as path="
        )
    return data if isinstance(data, str) else data.detach()


def _read(path: Path, access: Access | None) -> bytes:
    if access is not None:
        access.check_path(path)
    if path.exists() and not path.is_file():  # A pipe or a device may never end.
        raise AssetError(f"{path} is no ordinary file")
    return path.read_bytes()


def _download(url: str, access: Access | None) -> bytes:
    import http.client  # These are slow to import.
    import urllib.request

    def check(url: str) -> None:
        if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
            raise AssetError(f"{url} is not an http or https address")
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
                raise AssetError(f"{url} answers with the status {response.status}, and not 200")
            return _body(response, url)
    except (OSError, http.client.HTTPException) as error:
        raise AssetError(f"{url} does not load: {error!r}") from error


def _body(response: Any, url: str) -> bytes:
    """In pieces, since one `read` would allocate whatever length the server claims."""
    body = io.BytesIO()
    while body.tell() + (response.length or 0) <= MOST_DOWNLOADED:
        if not body.write(response.read(_PIECE)):
            if response.length:
                raise AssetError(f"{url} ends {response.length:,} bytes early")
            return body.getvalue()
    raise AssetError(f"{url} has more than {MOST_DOWNLOADED:,} bytes: give it as a file")
