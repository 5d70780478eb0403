"""Puts plugins' passes, candidates and importers to work, and names the one that fails."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from polytape._base.errors import ArgumentError, PluginError, TapeError
from polytape._device import KernelDevice, Limits
from polytape._engine.plugins import installed
from polytape._tape import tape
from polytape._tape.graph import Graph
from polytape._tape.verify import verify_graph
from polytape._templates.candidate import Candidate

log = logging.getLogger("polytape")


def load(path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> tape.Tape:
    """Read and verify a tape file, or a file that a plugin imports by its suffix.

    For a model that leaves shapes open, `inputs` gives by name an array, or a tuple for its shape.
    """
    importer = _importer(path)
    if takes_inputs(path):
        return importer(Path(path), inputs=dict(inputs or {}))
    if inputs:
        raise ArgumentError(
            f"{os.fspath(path)} has fixed shapes: leave out the inputs and shapes, which are for "
            "a model that leaves its own open"
        )
    return importer(Path(path))


def takes_inputs(path: str | os.PathLike[str]) -> bool:
    """Whether the file's tape depends on the inputs, which its importer then checks."""
    return "inputs" in inspect.signature(_importer(path)).parameters


def _importer(path: str | os.PathLike[str]) -> Callable[..., tape.Tape]:
    return dict(installed().found["importers"]).get(Path(path).suffix.lower(), tape.load)


def rewrite(graph: Graph) -> Graph:
    for tape_pass in installed().found["passes"]:
        before, graph = _interface(graph), tape_pass(graph)
        try:
            verify_graph(graph)
            if _interface(graph) != before:
                raise TapeError("its inputs or results changed")
        except TapeError as error:
            raise PluginError(f"the pass {tape_pass.__name__} broke the tape: {error}") from None
    return graph


def _interface(graph: Graph) -> object:
    ports = [[graph.values[value] for value in values] for values in (graph.inputs, graph.outputs)]
    return ports, [value in graph.updates for value in graph.inputs]


def candidates_for(device: KernelDevice, limits: Limits) -> Callable[[Graph], list[Candidate]]:
    """A source that raises costs one warning: the portable candidates are always there."""
    sources = list(installed().found["candidates"])

    def offers(body: Graph) -> list[Candidate]:
        found: list[Candidate] = []
        for source in list(sources):
            try:
                found += source(body, device, limits)
            except Exception as error:
                sources.remove(source)
                log.warning("the candidates of %s are left out: %r", source.__name__, error)
        return found

    return offers
