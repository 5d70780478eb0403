"""Ops by name. Plugins fill the registry at its first use."""

from __future__ import annotations

from collections.abc import Callable

from polytape._base.errors import PluginError
from polytape._base.op import Op


class Registry:
    """Maps names to ops, and remembers which plugin brought each."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}
        self._plugins: dict[str, str] = {}
        # Plugin loading is floors above this one, and hands itself down.
        self.load_plugins: Callable[[], object] = lambda: None

    def add(self, op: Op, plugin: str) -> None:
        if self._ops.setdefault(op.name, op) is not op:
            raise PluginError(
                f"the op {op.name!r} is claimed by both {self._plugins[op.name]!r} and {plugin!r}"
            )
        self._plugins.setdefault(op.name, plugin)

    def find(self, name: str) -> Op | None:
        if name not in self._ops:
            self.load_plugins()
        return self._ops.get(name)

    def __getitem__(self, name: str) -> Op:
        op = self._ops.get(name) or self.find(name)
        if op is None:
            raise PluginError(f"the op {name!r} is not registered: see `polytape plugins`")
        return op

    def plugin_of(self, name: str) -> str:
        """The plugin that registered the name, or an empty string."""
        self.load_plugins()
        return self._plugins.get(name, "")

    def all(self) -> list[Op]:
        self.load_plugins()
        return list(self._ops.values())


registry = Registry()
