"""Calls the graph passes and candidate sources of plugins, and names the one that fails."""

from __future__ import annotations

import logging
from collections.abc import Callable

from polytape._base.errors import PluginError, TapeError
from polytape._device_spec import DeviceSpec
from polytape._plugins.loader import installed
from polytape._tape.graph import Graph
from polytape._tape.verify import verify_graph
from polytape._templates.candidate import Candidate

log = logging.getLogger("polytape")


def apply_passes(graph: Graph) -> Graph:
    """Run each plugin's pass, and raise PluginError if one produces an invalid graph."""
    for tape_pass in installed().found["passes"]:
        before = _interface(graph)
        graph = tape_pass(graph)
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


def plugin_candidates(limits: DeviceSpec) -> Callable[[Graph], list[Candidate]]:
    """Return a function that lists the plugins' kernel candidates for a fusion group.

    A source that raises is dropped with one warning, since the built-in candidates always remain.
    """
    sources = list(installed().found["candidates"])

    def offers(body: Graph) -> list[Candidate]:
        found: list[Candidate] = []
        for source in list(sources):
            try:
                found += source(body, limits)
            except Exception as error:
                if body.variables:  # It may take only static sizes.
                    log.debug("%s offers nothing for dynamic sizes: %r", source.__name__, error)
                    continue
                sources.remove(source)
                log.warning("the candidates of %s are left out: %r", source.__name__, error)
        return found

    return offers
