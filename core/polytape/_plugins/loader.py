"""Loads each entry point separately, so that a broken plugin causes only a warning."""

from __future__ import annotations

import logging
import os
import threading
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

from polytape._base.errors import PluginError
from polytape._base.registry import Registry, registry
from polytape._plugins import hooks

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

log = logging.getLogger("polytape")


def command_name(command: Any) -> str:
    """Return the name of a command function, or of a `typer.Typer` group."""
    return getattr(command, "__name__", None) or command.info.name


# For each kind of contribution: how to get its name, and whether two plugins may share a name.
_KINDS: dict[str, tuple[Callable[[Any], str], bool]] = {
    "backends": (lambda backend: backend.name, False),
    "ops": (lambda op: op.name, False),
    "candidates": (lambda function: function.__name__, True),
    "passes": (lambda function: function.__name__, True),
    "importers": (lambda pair: pair[0], False),
    "inspectors": (lambda function: function.__name__, True),
    "commands": (command_name, False),
}


@dataclass
class Plugin:
    """One entry point: the names that it contributes, by kind, and its loading errors."""

    name: str
    distribution: str
    version: str
    provides: dict[str, list[str]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


class Plugins:
    """The contributions of a set of entry points. If two claim a name, the first keeps it."""

    def __init__(self, ops: Registry) -> None:
        self.loaded: list[Plugin] = []
        self.found: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
        self.bundled: set[str] = set()  # The packages that ship with Polytape, the core included.
        self._ops = ops
        self._commands_pending: list[tuple[Plugin, object]] = []
        self._owners: dict[tuple[str, str], str] = {}
        self._manager = pluggy.PluginManager("polytape")
        self._manager.add_hookspecs(hooks)

    def load(self, entry_points: Iterable[EntryPoint]) -> None:
        """Load Polytape's own entry points first, so that no other plugin can take their names."""
        for entry in sorted(
            entry_points, key=lambda e: (_distribution(e)[0] != "polytape", e.name)
        ):
            plugin = Plugin(entry.name, *_distribution(entry))
            self.loaded.append(plugin)
            if plugin.distribution == "polytape":
                self.bundled.add(entry.module.partition(".")[0])
            with _reporting_errors(plugin):
                module = entry.load()
                self._claim(plugin, self._contributions(module, _KINDS.keys() - {"commands"}))
                self._commands_pending.append((plugin, module))

    def commands(self) -> list[Callable[..., None]]:
        """Return the plugins' commands. They load on demand, since few programs need them."""
        while self._commands_pending:
            plugin, module = self._commands_pending.pop(0)
            with _reporting_errors(plugin):
                self._claim(plugin, self._contributions(module, {"commands"}))
        return self.found["commands"]

    def _contributions(self, module: object, kinds: Container[str]) -> list[tuple[str, str, Any]]:
        version = getattr(module, "POLYTAPE_API", None)
        if version is None:
            raise PluginError(f"its module must set POLYTAPE_API = {hooks.API_VERSION}")
        if version != hooks.API_VERSION:
            raise PluginError(
                f"it sets POLYTAPE_API = {version!r}, and this Polytape has plugin API "
                f"{hooks.API_VERSION}: install versions that match"
            )
        self._manager.register(module)
        try:
            self._manager.check_pending()
            if not self._manager.get_hookcallers(module):
                raise PluginError("it has no hook: decorate each with polytape.plugin.hookimpl")
            return [
                (kind, name_of(item), item)
                for kind, (name_of, _) in _KINDS.items()
                if kind in kinds
                for item in self._items(f"polytape_{kind}")
            ]
        finally:
            self._manager.unregister(module)

    def _items(self, hook: str) -> Iterator[Any]:
        for items in getattr(self._manager.hook, hook)():
            if not isinstance(items, Iterable):
                raise PluginError(f"{hook} must return a list, and returned {items!r}")
            yield from items

    def _claim(self, plugin: Plugin, contributions: list[tuple[str, str, Any]]) -> None:
        for kind, name, item in contributions:
            if (kind, name) in self._owners and not _KINDS[kind][1]:
                owner = self._owners[kind, name]
                plugin.errors.append(
                    f"{name!r} of the {kind} is claimed by both {owner!r} and {plugin.name!r}; "
                    f"{owner!r} keeps it"
                )
                continue
            if kind == "ops":
                self._ops.add(item, plugin.name)
            self._owners[kind, name] = plugin.name
            self.found[kind].append(item)
            plugin.provides.setdefault(kind, []).append(name)


@contextmanager
def _reporting_errors(plugin: Plugin) -> Iterator[None]:
    known = len(plugin.errors)
    try:
        yield
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        no_location = isinstance(error, PluginError) or frame.filename.startswith("<")
        place = "" if no_location else f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
        plugin.errors.append(f"{type(error).__name__}: {error}{place}")
    if plugin.errors[known:]:
        log.warning("plugin %r: %s", plugin.name, "; ".join(plugin.errors[known:]))


def _distribution(entry: EntryPoint) -> tuple[str, str]:
    return (entry.dist.name, entry.dist.version) if entry.dist else ("", "")


_lock = threading.RLock()
_installed: Plugins | None = None


def installed() -> Plugins:
    """Return the installed plugins, loading them at the first call."""
    global _installed
    with _lock:
        if _installed is None:
            from importlib.metadata import entry_points  # Slow to import.

            _installed = Plugins(registry)
            _installed.load(entry_points(group="polytape"))
        return _installed


registry.load_plugins = installed
