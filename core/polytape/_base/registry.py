"""The registry of ops by name, which plugins fill on first use."""

from __future__ import annotations

from collections.abc import Callable

from polytape._base.errors import PluginError
from polytape._base.op import Op


class Registry:
    """Maps names to ops, and records which plugin registered each."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}
        self._plugins: dict[str, str] = {}
        # The plugin loader is in a higher layer, which cannot be imported here, so it sets this.
        self.load_plugins: Callable[[], object] = lambda: None

    def add(self, op: Op, plugin: str) -> None:
        """Register an op. Raise PluginError if a different op already has its name."""
        if self._ops.setdefault(op.name, op) is not op:
            raise PluginError(
                f"the op {op.name!r} is claimed by both {self._plugins[op.name]!r} and {plugin!r}"
            )
        self._plugins.setdefault(op.name, plugin)

    def find(self, name: str) -> Op | None:
        """Return the op with this name, loading the plugins if necessary, or None."""
        if name not in self._ops:
            self.load_plugins()
        return self._ops.get(name)

    def __getitem__(self, name: str) -> Op:
        op = self._ops.get(name) or self.find(name)
        if op is None:
            raise PluginError(f"the op {name!r} is not registered: see `polytape plugins`")
        return op

    def plugin_of(self, name: str) -> str:
        """Return the name of the plugin that registered an op, or an empty string."""
        self.load_plugins()
        return self._plugins.get(name, "")

    def all(self) -> list[Op]:
        self.load_plugins()
        return list(self._ops.values())


registry = Registry()
