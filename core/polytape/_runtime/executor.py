"""Completes the device context with what runs graphs: compilation and eager ops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polytape._base.dtypes import Spec
from polytape._base.lru import Lru
from polytape._base.op import Attrs, IndexMap, Op
from polytape._compiler.target import Options, Tune, check_tune
from polytape._runtime import handoff
from polytape._runtime.context import DeviceContext
from polytape._runtime.dynamic import DynamicRunner, is_dynamic
from polytape._runtime.eager import EagerCompiler
from polytape._runtime.plans import Settings, compile_static
from polytape._runtime.runner import Runner
from polytape._runtime.storage import Storage, storage_of
from polytape._tape.graph import Graph, single
from polytape._tensor.checks import Check
from polytape._tensor.dispatch import Operand
from polytape._tensor.origins import caller
from polytape._tensor.tensor import Tensor

_MANY_COMPILATIONS = 1000  # Of one eager op, before a warning.
_HOT_RUNS = 4096  # After so many, a call of a dynamic kernel gets a static one.
_RESHAPE = IndexMap(None)


class _Eager(NamedTuple):
    runner: Runner
    specs: Sequence[Spec]
    runs: Iterator[int] | None  # Counts the runs of a dynamic kernel.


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
        self._eager: Lru[object, _Eager] = Lru(cache_size)
        self._eager_compiler = EagerCompiler(cache_size)

    def compile(
        self,
        graph: Graph,
        state: int,
        tune: Tune | None,
        candidate: str | None = None,
        *,
        names: Sequence[str] = (),
    ) -> Runner | DynamicRunner:
        """Return a runner for a graph whose last `state` inputs stay on the device.

        A dynamic graph gets its sizes from the arguments that have `names`, and compiles later.
        """
        check_tune(tune)
        settings = Settings(self, state, Options(tune or self.tune, self.strict, candidate))
        with self.locked():
            if is_dynamic(graph):
                return DynamicRunner(graph, settings, names)
            return compile_static(graph, settings)

    def eager_settings(self) -> Settings:
        """Return the settings for a graph that is not worth tuning or keeping memory for."""
        return Settings(self, 0, Options("off", self.strict, any_size=True), resident=False)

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
            if cached is None or (cached.runs is not None and next(cached.runs) >= _HOT_RUNS):
                graph = single(op, types, attrs, specs, origin)
                self._eager.discard(key)
                cached = self._eager.put(key, self._compile_eager(graph, is_hot=bool(cached)))
            return cached.runner.launch(operands, ())

    def _compile_eager(self, graph: Graph, *, is_hot: bool) -> _Eager:
        op, specs = graph.commands[0].op, [graph.values[value] for value in graph.outputs]
        if is_hot or self.compiler is None:
            return _Eager(compile_static(graph, self.eager_settings()), specs, None)
        before = self.compiler.loader.counts["compiled"]
        runner, is_generic = self._eager_compiler.runner(graph, self.eager_settings())
        if specs and self.compiler.loader.counts["compiled"] > before:
            why = "an option, or a size that its kernels must know, keeps changing"
            self.recompiles.count(op, f"the op {op.name}", why, _MANY_COMPILATIONS)
        return _Eager(runner, specs, itertools.count() if is_generic else None)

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
            runner, specs, runs = cached
            if runs is not None and next(runs) >= _HOT_RUNS:
                return None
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
            self._eager_compiler.clear()
            super().clear_caches()
