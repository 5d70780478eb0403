"""Tests a device and driver at their first use, and works around the faults that it finds.

    a launch of 1,024 threads does nothing      spec.threads = 512, and test again
    (a + b) - b gives a                         spec.fast_math = True, and test again

A fault that no change of the spec avoids raises `Refusal`. Both outcomes are cached on disk.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from importlib.metadata import version
from typing import Any, NamedTuple

from polytape._base.errors import CompileError, DeviceError
from polytape._device import Cache, DeviceInfo, KernelDevice
from polytape._device_spec import DeviceSpec
from polytape._self_test.probe import Findings, probe

_MAX_THREADS = 1024  # No template uses more.
_MIN_THREADS = 32
_MIN_ITERATIONS = 4096
_LOOP_MARGIN = 500  # Helper functions have short loops that the compiler does not count.


class Refusal(DeviceError):
    """The device gives wrong results, and there is no workaround. The text follows its name."""


class Workaround(NamedTuple):
    """A fault, and the fields of the spec that avoid it."""

    fault: str
    fields: dict[str, Any]


def self_test(info: DeviceInfo, device: KernelDevice, cache: Cache) -> tuple[str, ...]:
    """Adjust `device.spec`, and return a sentence for each fault that this works around."""
    if _mode() == "off":
        return ()
    key = f"{_key(info)} {device.dialect.__name__} {device.spec.to_json()}"
    stored = None if _mode() == "repeat" else cache.get(key)
    if stored is None:
        try:
            stored = json.dumps(_find_workarounds(info, device, cache)).encode()
        except Refusal as refusal:
            cache.put(_key(info), str(refusal).encode())
            raise
        cache.put(key, stored)
        if cache.get(_key(info)):
            cache.put(_key(info), b"")  # It has failed before.
    workarounds = [Workaround(*entry) for entry in json.loads(stored)]
    for workaround in workarounds:
        device.spec = dataclasses.replace(device.spec, **workaround.fields)
    return tuple(workaround.fault for workaround in workarounds)


def earlier_refusal(info: DeviceInfo, cache: Cache) -> str | None:
    """Return why this device and driver failed their self-test, if they have."""
    if _mode() in ("off", "repeat") or info.kind == "host":
        return None
    return (cache.get(_key(info)) or b"").decode() or None


def _mode() -> str | None:
    return os.environ.get("POLYTAPE_SELF_TEST")


@functools.cache
def _version() -> str:
    return version("polytape")


def _key(info: DeviceInfo) -> str:
    return f"self-test {_version()} {info!r}"


def _find_workarounds(info: DeviceInfo, device: KernelDevice, cache: Cache) -> list[Workaround]:
    spec, workarounds = device.spec, list[Workaround]()
    limit = min(spec.threads, spec.local_bytes // 4, _MAX_THREADS)
    threads = 1 << max(limit.bit_length() - 1, 0)
    while threads:
        try:
            findings = probe(device, spec, threads, cache)
        except CompileError:  # This is no trap, since the planner handles a refusal.
            threads = threads // 2 if threads > _MIN_THREADS else 0
            continue
        workaround = _workaround(findings, spec, threads)
        if workaround is None:
            break
        if not workaround.fields:
            raise Refusal(
                f"in the self-test of its driver, {info.driver}, {workaround.fault}. Update the "
                f"driver. `polytape doctor --device {info.id}` repeats the test. To debug a "
                "backend, set POLYTAPE_SELF_TEST=off"
            )
        workarounds.append(workaround)
        spec = dataclasses.replace(spec, **workaround.fields)
        threads = min(threads, spec.threads)
    return workarounds


def _workaround(found: Findings, spec: DeviceSpec, threads: int) -> Workaround | None:
    """Return the first fault, if there is one. It has no fields if nothing is left to try."""
    fewer_threads = {"threads": threads // 2} if threads > _MIN_THREADS else {}
    if found.skipped:
        return Workaround(f"it silently skips a launch of {threads} threads", fewer_threads)
    if found.wrong_barrier:
        fault = f"a workgroup of {threads} threads exchanges wrong values"
        return Workaround(fault, fewer_threads)
    if found.wrong_shuffle:
        no_subgroups = {"subgroup": 1, "matrix_units": (), "chain": 0} if spec.subgroup > 1 else {}
        return Workaround(f"its subgroups do not have {spec.subgroup} threads", no_subgroups)
    if found.wrong_arithmetic:
        fault = f"its compiler's fast math changes the value of {found.wrong_arithmetic[0]}"
        return Workaround(fault, {} if spec.fast_math else {"fast_math": True})
    if found.iterations is not None:
        shorter = found.iterations - _LOOP_MARGIN
        fields = {"iterations": shorter} if _MIN_ITERATIONS < shorter < spec.iterations else {}
        return Workaround(f"it silently ends a loop after {found.iterations} iterations", fields)
    return None
