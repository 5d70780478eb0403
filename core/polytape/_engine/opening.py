"""Opens a device for an engine, and puts it through its self-test."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import NamedTuple

from polytape._base.errors import DeviceError
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._device import DeviceInfo, KernelDevice, TapeDevice
from polytape._plugins import devices
from polytape._self_test import Refusal, self_test

log = logging.getLogger("polytape")


class Opened(NamedTuple):
    info: DeviceInfo
    device: KernelDevice | TapeDevice
    workarounds: tuple[str, ...]


def open_device(name: str | None) -> Opened:
    """Open the best device that matches the name and passes its self-test."""
    info = devices.find(name)
    while True:
        try:
            return _open(info)
        except Refusal as refusal:
            reason = str(refusal)
        devices.refuse(info, reason)
        refused, info = info, devices.find(name)
        log.warning("%s is used, because %s cannot be: %s", info, refused, reason)


def _open(info: DeviceInfo) -> Opened:
    with devices.lock:
        device = devices.backends()[info.backend].open(info)
    if isinstance(device, TapeDevice):
        return Opened(info, device, ())
    try:
        return Opened(info, device, self_test(info, device, DiskCache()))
    except BaseException:
        with suppress(DeviceError):
            device.close()
        raise
