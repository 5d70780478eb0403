"""Starts a Ray cluster that is reachable only from this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from polytape import ArgumentError, PluginError
from polytape.plugin import import_extra

_LOOPBACK = "127.0.0.1"
# Despite its name, the first variable applies on Linux too. Without it, Ray replaces the loopback
# address with the LAN address.
_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_FIXED_OPTIONS = {"address": "local", "include_dashboard": False, "_node_ip_address": _LOOPBACK}


@contextmanager
def local_cluster(**options: Any) -> Iterator[None]:
    """Run Ray on this machine for the duration of a `with` block.

    The cluster listens on loopback only, and usage reporting is off. It starts no dashboard, state
    API or job API, because their server queries the cloud providers' metadata addresses even with
    reporting off. Ray keeps an access token in `~/.ray`, and its logs in the temporary folder.

    Args:
        **options: Passed to `ray.init`, such as `num_cpus`.

    Raises:
        ArgumentError: If Ray is already running, or an option sets the address or the dashboard.
        PluginError: If this version of Ray lacks the internals that are turned off here. Ray has no
            public switch for them.
    """
    ray = import_extra("ray", "ray", name="Ray")
    if fixed := options.keys() & _FIXED_OPTIONS.keys():
        raise ArgumentError(f"local_cluster sets {min(fixed)} itself. To choose it, call ray.init")
    if ray.is_initialized():
        raise ArgumentError("Ray is running already: use that cluster, or call ray.shutdown()")
    with ExitStack() as stack:
        stack.enter_context(_environment(_ENVIRONMENT))
        try:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # The API server queries cloud metadata services, even with usage reports off.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise PluginError(
                f"Ray {ray.__version__} cannot be kept on loopback ({error}): use ray.init"
            ) from None
        stack.callback(ray.shutdown)
        ray.init(**options, **_FIXED_OPTIONS)
        yield


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
