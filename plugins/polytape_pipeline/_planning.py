"""Builds a pipeline's execution plan, and checks its data flow and streams before it runs."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Sequence

import polytape as pt
from polytape_pipeline import _dataflow, _wiring
from polytape_pipeline._errors import PipelineError, PortError, unknown_name
from polytape_pipeline._queue import Join
from polytape_pipeline._run.links import Link
from polytape_pipeline._run.runtime import Plan, Route
from polytape_pipeline._streams import MediaStream

log = logging.getLogger("polytape")


def build_plan(
    routes: Sequence[Route],
    connections: Sequence[_wiring.Connection],
    links: Sequence[Link],
    kept: Collection[str],
) -> Plan:
    """Plan `routes`, which are in execution order. Each result must be read or be in `kept`."""
    first = next((k for k, route in enumerate(routes) if route.merged), len(routes))
    if connections and routes[first:]:
        raise PortError("a pipeline cannot have both connections and a merged stage")
    watched = set(kept)
    for route, following in itertools.pairwise(routes):
        if following.merged or following.include or following.exclude:
            watched.add(route.stage.id)
    stages = [route.stage for route in routes]
    for _, error in _dataflow.miswired_stages(stages, connections, watched):
        raise error
    for link in links if stages else ():
        _wiring.resolve_output(stages[-1].id, stages[-1]._result_names, link.output)
    feeds: dict[str, list[_wiring.Connection]] = {}
    for connection in connections:
        feeds.setdefault(connection.target, []).append(connection)
    sole_readers = {} if connections else _dataflow.sole_readers(stages, watched)
    return Plan(routes[:first], routes[first:], feeds, sole_readers)


def check_named_streams(id: str, plan: Plan, streams: Sequence[MediaStream]) -> None:
    """Warn about an unknown stream id, or raise if all streams are files, which start at once."""
    ids = [stream.id for stream in streams]
    for name in sorted(plan.named_streams().difference(ids)):
        if streams and all(x._starts_immediately and not x.live for x in streams):
            raise pt.UnknownNameError(unknown_name("stream", name, ids))
        log.warning(
            "the pipeline %r refers to the stream %r, which has not been added yet", id, name
        )


def select_join(plan: Plan, streams: Sequence[MediaStream]) -> Join | None:
    """Return the join to use. Files are always joined, because their arrival order is random."""
    if plan.merged and plan.merged[0].join:
        return plan.merged[0].join
    if plan.merged and len(streams) > 1 and not any(x.live for x in streams):
        return Join()
    check_merge_by_arrival(plan, streams)
    return None


def check_merge_by_arrival(plan: Plan, streams: Sequence[MediaStream]) -> None:
    files = [x.id for x in streams if not x.live]
    if plan.merged and files and len(streams) > 1:
        raise PipelineError(
            f"a merge by arrival would skip frames of {files[0]!r}, which is not live: give "
            "merged=Join() to pair frames by time, or make all streams live"
        )
