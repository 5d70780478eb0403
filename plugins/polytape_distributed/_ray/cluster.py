"""A Ray cluster that stays on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from polytape import ArgumentError, PluginError
from polytape.plugin import import_extra

_LOOPBACK = "127.0.0.1"
# Despite its name, the first holds on Linux too. Without it, Ray swaps loopback for the LAN.
_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_FIXED = {"address": "local", "include_dashboard": False, "_node_ip_address": _LOOPBACK}


@contextmanager
def local_cluster(**options: Any) -> Iterator[None]:
    """Run Ray for this block, on loopback and with no usage reports. Options go to `ray.init`."""
    ray = import_extra("ray", "ray", name="Ray")
    if fixed := options.keys() & _FIXED.keys():
        raise ArgumentError(f"local_cluster sets {min(fixed)} itself: for another, call ray.init")
    if ray.is_initialized():
        raise ArgumentError("Ray is running already: use that cluster, or call ray.shutdown()")
    with ExitStack() as stack:
        stack.enter_context(_variables(_ENVIRONMENT))
        try:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # The API server asks the clouds' metadata services where it is, even with reports off.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise PluginError(
                f"Ray {ray.__version__} cannot be kept on loopback ({error}): use ray.init"
            ) from None
        stack.callback(ray.shutdown)
        ray.init(**options, **_FIXED)
        yield


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
