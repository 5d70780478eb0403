"""Lists the backends' devices, and resolves a device name."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from polytape._base.errors import DeviceError
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._device import Backend, DeviceInfo
from polytape._plugins.loader import installed
from polytape._self_test import earlier_refusal

FORKED = (
    "a GPU driver cannot be used in a process forked after it was opened: "
    'start processes with multiprocessing.get_context("spawn")'
)
_BACKEND_ORDER = ("cuda", "webgpu", "opencl", "reference")
_KIND_ORDER = ("discrete", "integrated", "host", "software")


@dataclass(frozen=True)
class Listing:
    """A backend's devices.

    Attributes:
        devices: Those that can be used.
        problem: If there are none, the reason and the fix.
        unusable: The reason and the fix for each of the others. They keep their numbers.
    """

    backend: str
    devices: tuple[DeviceInfo, ...]
    problem: str | None = None
    unusable: Mapping[DeviceInfo, str] = field(default_factory=dict)

    def without(self, info: DeviceInfo, reason: str) -> Listing:
        """Return the listing in which this device is unusable."""
        usable = tuple(other for other in self.devices if other != info)
        unusable = {**self.unusable, info: reason}
        return Listing(self.backend, usable, None if usable else _explained(unusable), unusable)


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
    found = Listing(backend.name, devices, None if devices else "the backend lists none")
    for info in devices:
        reason = _why_unusable(backend, info) or earlier_refusal(info, DiskCache())
        if reason:
            found = found.without(info, reason)
    return found


def _why_unusable(backend: Backend, info: DeviceInfo) -> str | None:
    """Ask the backend's optional method of that name."""
    ask = getattr(backend, "why_unusable", None)
    try:
        return None if ask is None else ask(info)
    except Exception as error:  # A broken device must not hide the others.
        return f"{type(error).__name__}: {error}"


def refuse(info: DeviceInfo, reason: str) -> None:
    """Mark a device as unusable for the rest of the process, so that `find` passes it over.

    `reason` follows the device's name in messages. It gives the fix too, and has no final period.
    """
    with lock:
        listing(backends()[info.backend])
        process, found = _listings[info.backend]
        _listings[info.backend] = process, found.without(info, reason)


def _explained(unusable: Mapping[DeviceInfo, str]) -> str:
    return ". ".join(f"{info} cannot be used: {reason}" for info, reason in unusable.items())


def devices() -> list[DeviceInfo]:
    """List every usable device of every backend.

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
    matches = [info for info in found.devices if _matches(info, which)]
    if matches:
        return _preferred(matches)
    unusable = {info: why for info, why in found.unusable.items() if _matches(info, which)}
    if unusable:
        raise DeviceError(f"{_explained(unusable)}. Or {_choices()}")
    raise DeviceError(f"no device {name!r}: there is {', '.join(map(str, found.devices))}")


def _matches(info: DeviceInfo, which: str) -> bool:
    # A longer number is more likely part of a model's name than an index.
    is_index = which.isdecimal() and len(which) < 3
    return str(info.index) == which if is_index else which in info.name.lower()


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
