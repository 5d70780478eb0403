"""The checks of a whole pipeline before it runs: of its stages' data flow, and of its streams."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Sequence

import polytape as pt
from polytape_pipeline import _dataflow, _wiring
from polytape_pipeline._errors import PipelineError, PortError, unknown
from polytape_pipeline._queue import Join
from polytape_pipeline._run.links import Link
from polytape_pipeline._run.runtime import Plan, Route
from polytape_pipeline._streams import MediaStream

log = logging.getLogger("polytape")


def plan_of(
    routes: Sequence[Route],
    connections: Sequence[_wiring.Connection],
    links: Sequence[Link],
    kept: Collection[str],
) -> Plan:
    """`routes` are in the order of their running. Each result needs a reader, or to be `kept`."""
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
        _wiring.output_of(stages[-1].id, stages[-1]._result_names, link.output)
    feeds: dict[str, list[_wiring.Connection]] = {}
    for connection in connections:
        feeds.setdefault(connection.target, []).append(connection)
    sole_readers = {} if connections else _dataflow.sole_readers(stages, watched)
    return Plan(routes[:first], routes[first:], feeds, sole_readers)


def check_named_streams(id: str, plan: Plan, streams: Sequence[MediaStream]) -> None:
    """A missing stream can still be added in time, unless all are files, which run at once."""
    ids = [stream.id for stream in streams]
    for name in sorted(plan.named_streams().difference(ids)):
        if streams and all(x._pulls and not x.live for x in streams):
            raise pt.UnknownNameError(unknown("stream", name, ids))
        log.warning("the pipeline %r names the stream %r, and has none so far", id, name)


def join_of(plan: Plan, streams: Sequence[MediaStream]) -> Join | None:
    """Files are merged by time, because the order in which their frames arrive is chance."""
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
