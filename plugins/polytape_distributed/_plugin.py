"""The plugin hooks. Every Polytape program loads this module, so it imports little."""

from __future__ import annotations

from polytape.op import Op
from polytape.plugin import hookimpl
from polytape_distributed._mpi.op import mpi_all_reduce

POLYTAPE_API = 1


@hookimpl
def polytape_ops() -> list[Op]:
    return [mpi_all_reduce]
