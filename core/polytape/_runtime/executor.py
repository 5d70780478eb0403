"""Completes the device context with what runs graphs: compilation and eager ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from polytape._base import collector
from polytape._base.dtypes import Spec
from polytape._base.lru import Lru
from polytape._base.op import Attrs, IndexMap, Op
from polytape._compiler.graph.checks import lower_checks
from polytape._compiler.target import Options, Tune, check_tune
from polytape._plugins.extensions import apply_passes
from polytape._runtime import handoff
from polytape._runtime.context import DeviceContext
from polytape._runtime.host_step import whole_graph_plan
from polytape._runtime.runner import Runner
from polytape._runtime.storage import Storage, storage_of
from polytape._tape.graph import Graph, single
from polytape._tensor.checks import Check
from polytape._tensor.dispatch import Operand
from polytape._tensor.origins import caller
from polytape._tensor.tensor import Tensor

_MANY_SHAPES = 1000  # Compilations of one eager op before a warning.
_RESHAPE = IndexMap(None)


class DeviceExecutor(DeviceContext):
    """A device context that compiles graphs into runners.

    An eager op is a graph of one command, whose runner is cached by op, attributes and operand
    types. `strict` and `tune` are the options of the same names of `Engine`.
    """

    def __init__(
        self, *args: Any, strict: bool, tune: Tune, cache_size: int, **options: Any
    ) -> None:
        super().__init__(*args, cache_size=cache_size, **options)
        self.strict = strict
        self.tune: Tune = tune
        self._eager: Lru[object, tuple[Runner, Sequence[Spec]]] = Lru(cache_size)

    def compile(
        self,
        graph: Graph,
        state: int,
        tune: Tune | None,
        candidate: str | None = None,
        *,
        eager: bool = False,
    ) -> Runner:
        """Return a runner for a graph whose last `state` inputs stay on the device."""
        check_tune(tune)
        with self.locked(), collector.paused():
            graph, sites = lower_checks(graph, state)
            if self.compiler is None:
                return Runner(self, whole_graph_plan(graph), state, resident=False, sites=sites)
            options = Options(tune or self.tune, self.strict, candidate, any_size=eager)
            build = functools.partial(self.compiler.compile, apply_passes(graph), state, options)
            loaded = self.pool.retry_on_oom(build, "more kernels")
            return Runner(self, loaded, state, resident=not eager, sites=sites)

    def apply(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[Storage]:
        for x in operands:
            if isinstance(x, Tensor) and x.impl.executor is not self:
                self.check_owner(x)
        if op.lowering == _RESHAPE and isinstance(operands[0], Tensor):
            return [storage_of(operands[0])]
        types = [Spec(x.shape, x.dtype) for x in operands]
        key: tuple[object, ...] = (op, repr(attrs) if attrs else "", *types)
        origin = None
        if isinstance(op, Check):  # Its error names the source line, so each line needs a runner.
            origin = caller()
            key += (origin,)
        with self.locked():
            cached = self._eager.get(key)
            if cached is None:
                graph = single(op, types, attrs, specs, origin)
                if self.compiler is not None and specs:
                    why = "its shapes or its arguments keep changing. Pad tensors to a few shapes"
                    self.recompiles.count(op, f"the op {op.name}", why, _MANY_SHAPES)
                cached = self._eager.put(key, (self.compile(graph, 0, "off", eager=True), specs))
            return cached[0].launch(operands, ())

    def apply_cached(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs
    ) -> list[Tensor] | None:
        key: list[object] = [op, repr(attrs) if attrs else ""]
        for x in operands:
            if not isinstance(x, Tensor):
                key.append((x.shape, x.dtype))
            elif x.impl.executor is self:
                key.append(x.spec)
            else:
                return None
        with self.lock:
            cached = self._eager.get(tuple(key))
            if not cached or self._unusable or self._exiting_thread:
                return None
            runner, specs = cached
            outputs = runner.launch(operands, ())
        if len(outputs) == 1:
            return [Tensor(specs[0], outputs[0])]
        return list(map(Tensor, specs, outputs))

    def export_dlpack(self, tensor: Tensor, *request: Any) -> Any:
        self.raise_device_errors(tensor)
        return handoff.export_dlpack(self, tensor, *request)

    def cuda_array_interface(self, tensor: Tensor) -> dict[str, Any]:
        self.raise_device_errors(tensor)
        return handoff.cuda_array_interface(self, tensor)

    def clear_caches(self) -> None:
        with self.locked():
            self.async_uploads.finish()
            self._eager.clear()
            super().clear_caches()
