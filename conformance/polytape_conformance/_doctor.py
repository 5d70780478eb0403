"""The `polytape doctor` command."""

import json
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import typer

import polytape as pt
from polytape.console import DeviceOption, JsonOption, print_json
from polytape_conformance import _checkup, _suite

_PACKAGES = re.compile(r"numpy|wgpu|pyopencl|cuda-bindings|(cupy|nvmath|nvidia-cuda-nvrtc).*")
_VARIABLES = ("POLYTAPE_", "WGPU_", "VK_", "MESA_", "OCL_", "POCL_", "CUDA_VISIBLE_DEVICES")
_LIMITS = ("threads", "subgroup", "local_bytes", "bindings", "binding_bytes", "cores", "fast_math")


def doctor(
    device: DeviceOption = None,
    seconds: Annotated[
        int, typer.Option(min=1, help="Start no more cases after this many seconds.")
    ] = 25,
    as_json: JsonOption = False,
) -> None:
    """Check a device for half a minute, and print a report to paste into a bug.

    It repeats the device's self-test, and runs the most telling conformance cases. The exit
    status is 1 if the device does not open, fails a case, crashes or hangs.
    """
    typer.echo(f"Checking for about {seconds + 5} seconds...", err=True)
    checkup = _checkup.check(device, seconds)
    packages = (x for x in distributions() if _PACKAGES.fullmatch(str(x.name)))
    report = {
        "polytape": pt.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "packages": {x.name: x.version for x in packages},
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
        "backends": _backends(),
        "seconds": seconds,
        **asdict(checkup),
        "healthy": checkup.is_healthy,
    }
    report = _without_home(report)
    if as_json:
        print_json(report)
    else:
        typer.echo("\n".join(["```", *_lines(report), "```"]))
    raise typer.Exit(0 if checkup.is_healthy else 1)


def _backends() -> list[dict[str, Any]]:
    """List the devices in another process, because a driver can crash as it starts."""
    command = [sys.executable, "-m", "polytape", "devices", "--json"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_checkup.STEP_SECONDS)
        done.check_returncode()
        return json.loads(done.stdout)["backends"]
    except (subprocess.SubprocessError, ValueError) as error:
        problem = f"listing the devices failed: {error}"
        return [{"backend": "all", "devices": [], "unusable": [], "problem": problem}]


def _without_home(data: Any) -> Any:
    """Write the home folder as `~`, so that a public report does not show the user's name."""
    if isinstance(data, dict):
        return {key: _without_home(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_home(item) for item in data]
    home = Path.home()
    return data.replace(str(home), "~") if isinstance(data, str) and home.name else data


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"Polytape {report['polytape']}, Python {report['python']}, {report['system']}"
    yield "Packages: " + ", ".join(" ".join(item) for item in sorted(report["packages"].items()))
    yield from (f"Set: {name}={value}" for name, value in report["environment"].items())
    for backend in report["backends"]:
        yield from (f"Found: {_describe(info)}" for info in backend["devices"])
        for info in backend["unusable"]:
            yield f"Not usable: {_describe(info)}: {info['problem']}"
        if backend["problem"] and not backend["unusable"]:
            yield f"Not usable: {backend['backend']}: {backend['problem']}"
    yield ""
    if report["device"]:
        yield from _device_lines(report)
    if report["error"]:
        yield f"ERROR: {report['error']}"
    verdict = "FAULTY" if report["device"] else "the device did not open"
    yield f"Result: {'no fault found' if report['healthy'] else verdict}"


def _device_lines(report: dict[str, Any]) -> Iterator[str]:
    device, limits = report["device"], report["limits"]
    yield f"Checked: {_describe(device)}"
    if device["kind"] == "host":
        yield "This device runs no kernels. To check another one, name it with --device."
    else:
        yield "Limits: " + ", ".join(f"{name}={limits[name]}" for name in _LIMITS)
        lacking = sorted({"int64", "float64"} - set(limits["dtypes"]))
        yield from (f"Not native: {name}" for name in lacking)
        yield from (f"Worked around: {fault}" for fault in report["workarounds"])
    tally = Counter(case["status"] for case in report["cases"])
    counts = ", ".join(f"{tally[x]} {x}" for x in ("passed", "failed", "skipped"))
    yield f"Cases, as many as fit in {report['seconds']} s: {counts}"
    for case in report["cases"]:
        if case["status"] == "failed":
            yield f"FAILED {case['id']}: {case['message']}"
            yield f"  repeat it with: {_suite.repeat_command(case['id'], device['id'])}"


def _describe(info: dict[str, Any]) -> str:
    return f"{info['id']}, {info['name']} ({info['kind']}), {info['driver']}"
