"""Prints each stage of a compilation to the logger `polytape.compiler`, at the level DEBUG."""

from __future__ import annotations

import logging

from polytape._tape.graph import Graph
from polytape._tape.listing import graph_listing

_log = logging.getLogger("polytape.compiler")


def dump(after: str, stage: object) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug(
            "after %s:\n%s\n", after, graph_listing(stage) if isinstance(stage, Graph) else stage
        )
