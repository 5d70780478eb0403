"""Lists the backends' devices, and resolves a device name."""

from __future__ import annotations

import operator
import os
import threading
from dataclasses import dataclass

from polytape._base.errors import DeviceError
from polytape._device import Backend, DeviceInfo
from polytape._plugins.loader import installed

FORKED = (
    "a GPU driver cannot be used in a process forked after it was opened: "
    'start processes with multiprocessing.get_context("spawn")'
)
_BACKEND_ORDER = ("cuda", "webgpu", "opencl", "reference")
_KIND_ORDER = ("discrete", "integrated", "host", "software")


@dataclass(frozen=True)
class Listing:
    """A backend's devices. If it has none, `problem` gives the reason and the fix."""

    backend: str
    devices: tuple[DeviceInfo, ...]
    problem: str | None = None


_listings: dict[str, tuple[int, Listing]] = {}
_preference = 0
lock = threading.RLock()  # Drivers are started, and devices opened, by one thread at a time.


def backends() -> dict[str, Backend]:
    """Return the installed backends by name, in order of preference."""
    found = {backend.name: backend for backend in installed().found["backends"]}
    return {name: found[name] for name in dict.fromkeys((*_BACKEND_ORDER, *found)) if name in found}


def listing(backend: Backend) -> Listing:
    """Return a backend's devices. The backend is queried once per process."""
    with lock:
        if backend.name not in _listings:
            _listings[backend.name] = os.getpid(), _query(backend)
    process, found = _listings[backend.name]
    if process != os.getpid() and any(info.kind != "host" for info in found.devices):
        return Listing(backend.name, (), FORKED)
    return found


def _query(backend: Backend) -> Listing:
    try:
        devices = tuple(backend.devices())
    except DeviceError as error:
        return Listing(backend.name, (), str(error))
    except Exception as error:  # A broken driver must not hide the other backends.
        return Listing(backend.name, (), f"{type(error).__name__}: {error}")
    return Listing(backend.name, devices, None if devices else "the backend lists none")


def devices() -> list[DeviceInfo]:
    """List every device of every backend.

    Example:
        >>> "reference" in [device.id for device in pt.devices()]
        True
    """
    return [info for backend in backends().values() for info in listing(backend).devices]


def find(name: str | None) -> DeviceInfo:
    """Resolve `backend`, `backend:index` or `backend:part-of-its-name`. None means the default."""
    name = name or os.environ.get("POLYTAPE_DEVICE")
    if not name:
        return _best()
    if not isinstance(name, str):
        raise DeviceError(f"a device is named by a string such as 'webgpu:0', not {name!r}")
    backend, _, which = name.strip().lower().partition(":")
    backend = "reference" if backend == "cpu" else backend
    if backend not in backends():
        raise DeviceError(f"no backend is called {backend!r}. {_choices().capitalize()}")
    found = listing(backends()[backend])
    if found.problem:
        raise DeviceError(f"no {backend} device: {found.problem}. Or {_choices()}")
    by_index = [info for info in found.devices if str(info.index) == which]
    # A longer number is more likely part of a model's name than an index.
    is_index = which.isdecimal() and len(which) < 3
    matches = by_index if is_index else [i for i in found.devices if which in i.name.lower()]
    if not matches:
        raise DeviceError(f"no device {name!r}: there is {', '.join(map(str, found.devices))}")
    return _preferred(matches)


def prefer_device(number: int) -> None:
    """Choose among several equally good devices that match a name.

    Polytape then takes the device at position `number`, modulo their count. Pass a process's local
    rank to spread processes over the GPUs of a machine.
    """
    global _preference
    _preference = operator.index(number)


def _preferred(found: list[DeviceInfo]) -> DeviceInfo:
    best = min(found, key=lambda info: _KIND_ORDER.index(info.kind))
    equally_good = [
        info for info in found if (info.backend, info.kind) == (best.backend, best.kind)
    ]
    return equally_good[_preference % len(equally_good)]


def _best() -> DeviceInfo:
    """Return a hardware GPU, discrete before integrated, or else the reference."""
    usable = []
    for backend in backends().values():
        usable += [info for info in listing(backend).devices if info.kind != "software"]
        if any(info.kind == "discrete" for info in usable):
            break  # No later backend can be better, so their drivers are not started.
    if not usable:
        raise DeviceError("no backend is installed: see `polytape plugins`")
    return _preferred(usable)


def _choices() -> str:
    return f"choose one of: {', '.join(info.id for info in devices())}"
