"""Keeps plans on disk, so that a warm start traces and prints no kernel.

A stale plan would give wrong results, so its key covers all that a plan depends on: the graph, the
spec, the options and the code that planned it. Other people's code can depend on anything, so a
plan is not cached if their op, dialect or candidate takes part in it.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from polytape._base.op import Op
from polytape._base.started import IMPORTED_AT_NS
from polytape._compiler.launch.plan import Plan
from polytape._compiler.launch.serialize import (
    decode_plan,
    encode_plan,
    is_serializable,
    origins_of,
)
from polytape._compiler.target import Options, Target
from polytape._device import Cache
from polytape._kernel.printer import Dialect
from polytape._tape.dimensions import all_commands
from polytape._tape.graph import Graph


@dataclass(frozen=True, eq=False)
class PlanCache:
    """Plans in a disk cache.

    Attributes:
        builtin_ops: The ops that the core itself defines.
        bundled: The names of the packages that ship with Polytape.
        candidate_sources: The plugins' functions that offer candidates.
    """

    cache: Cache
    builtin_ops: Container[Op]
    bundled: Container[str]
    candidate_sources: Iterable[object]

    def key(self, graph: Graph, state: int, target: Target, options: Options) -> str | None:
        """Return the key of a plan, or None if it must not be cached."""
        printers = [cls for cls in target.dialect.__mro__ if cls not in Dialect.__mro__]
        authors = [PlanCache, *printers, *self.candidate_sources]
        versions = [self._code_version(author) for author in authors]
        if None in versions or not all(c.op in self.builtin_ops for c in all_commands(graph)):
            return None
        origins, digest = origins_of(graph), hashlib.sha256()
        description = (
            (versions, np.__version__, ml_dtypes.__version__, sys.version),
            (target.spec.to_json(), target.dialect.OPS, options, state),
            [(spec.shape, spec.dtype.name) for spec in graph.values],
            [
                (c.op.name, c.operands, c.attrs, c.results, origins[c.origin])
                for c in all_commands(graph)
            ],
            (origins.get(None), graph.inputs, graph.outputs, graph.updates),
            list(graph.constants),
            [variable._replace(example=0) for variable in graph.variables],
        )
        digest.update(repr(description).encode())
        for array in graph.constants.values():
            digest.update(array.tobytes())
        return f"plan {digest.hexdigest()}"

    def get(self, key: str, graph: Graph) -> Plan | None:
        data = self.cache.get(key)
        return None if data is None else decode_plan(data, graph)

    def put(self, key: str, graph: Graph, plan: Plan) -> None:
        if is_serializable(plan):
            self.cache.put(key, encode_plan(plan, graph))

    def _code_version(self, author: object) -> str | None:
        """Identify a class or function by its name and by the files of its top-level package."""
        module, name = getattr(author, "__module__", ""), getattr(author, "__qualname__", "")
        package = module.partition(".")[0]
        if package not in self.bundled or "<locals>" in name:  # Each closure may differ.
            return None
        files = _package_version(package)
        return None if files is None else f"{module}.{name} {files}"


@functools.cache
def _package_version(name: str) -> str | None:
    """Hash the sizes and times of a package's files, unless one may differ from what is loaded."""
    paths = []
    for root in sys.modules[name].__path__:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [subfolder for subfolder in subfolders if subfolder != "__pycache__"]
            paths += [os.path.join(folder, file) for file in names]
    try:
        files = {path: os.stat(path) for path in sorted(paths)}
    except OSError:  # The package is being replaced.
        return None
    # A package in a zip file has no files of its own.
    if not files or any(status.st_ctime_ns >= IMPORTED_AT_NS for status in files.values()):
        return None
    stamps = [(path, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in files.items()]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
