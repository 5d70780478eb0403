"""Frames cross a link without loss, whatever the order of starting and stopping."""

import threading
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest

from polytape_media import Frame, VideoReader, VideoWriter
from polytape_pipeline import (
    IterableStream,
    MediaStream,
    Pipeline,
    PipelineError,
    PortError,
    StageBuilder,
    load_network,
)
from tests.pipeline.support import (
    TIMEOUT,
    Gate,
    add_streams,
    link,
    network,
    numbers,
    op,
    outcomes,
    pipeline,
    record_events,
    stage,
)

COUNT = 60
ALL = list(range(COUNT))


def chain(**options):
    pipelines = [pipeline(stage("s", op("abs")), id=id, **options) for id in "abc"]
    links = [link(*ids, mode="latest_autorun") for ids in ("ab", "bc")]
    return load_network(network(*pipelines, inter_pipeline_links=links))


@pytest.mark.parametrize("options", [{}, {"queue": {}}, {"queue": {"max_total_items": 2}}])
def test_a_network_with_no_strategy_keeps_every_live_frame(reference, options):
    with chain(**options) as loaded:
        first, _, last = loaded.pipelines.values()
        (stream,), results = add_streams(first, "camera"), last.results(limit=None)
        loaded.start()
        assert all(stream.push(k) for k in ALL)
        assert "strategy" not in str(loaded.document)
    assert numbers(results) == ALL


@pytest.mark.parametrize("strategy", ["latest_only", "latest_n", "drop_on_overrun", "batched"])
def test_a_file_gets_backpressure_across_links_under_every_strategy(reference, strategy):
    with chain(queue={"strategy": strategy}) as loaded:
        first, _, last = loaded.pipelines.values()
        first.add_stream(IterableStream("file", ALL))
        results = last.results(limit=1)
        loaded.start()
        assert numbers(next(results) for _ in ALL) == ALL


def test_live_frames_may_be_dropped_but_never_replace_a_files_frames(reference):
    gate = Gate()
    with Pipeline("b", [gate.stage()], queue="latest_only") as b, Pipeline("a") as a:
        a.link(b, autorun=True)
        (file,), (camera,) = add_streams(a, "file", live=False), add_streams(a, "camera")
        results, forwarded = b.results(), a.results()
        a.start()
        gate.hold(camera)
        file.push(1), camera.push(2), camera.push(3)
        assert numbers(next(forwarded) for _ in range(4)) == [0, 1, 2, 3]
        gate.opened.set()
    assert numbers(results) == [0, 1, 3] and b.stats().dropped == 1


def test_starting_a_source_starts_its_autorun_targets(reference):
    with chain() as loaded:
        first, _, last = loaded.pipelines.values()
        first.add_stream(IterableStream("file", ALL))
        results = last.results(limit=None)
        assert first.start().wait(TIMEOUT)
        with pytest.raises(PipelineError, match="before start"):
            last.results()
    assert numbers(results) == ALL


def test_a_target_that_stops_first_waits_for_the_frames_in_flight(reference):
    with chain() as loaded:
        first, _, last = loaded.pipelines.values()
        (stream,), drops = add_streams(first, "a"), record_events(last, "frame_dropped")
        unread, results = first.results(limit=1), last.results(limit=1)
        loaded.start()
        for k in range(10):
            stream.push(k)
        last.stop()
        assert numbers(results) == list(range(10)) and not drops
        stream.push(10)
    assert len(list(unread)) == 11
    assert [x.details["reason"] for x in drops] == ["stopped"] and last.stats().dropped == 1


@pytest.mark.parametrize("drain", [True, False])
def test_a_stop_does_not_wait_for_a_reader_downstream(reference, drain):
    with chain(queue={"max_total_items": 2}) as loaded:
        first, _, last = loaded.pipelines.values()
        (stream,), results = add_streams(first, "a"), last.results(limit=1)
        loaded.start()
        for k in range(10):  # The capacity of the three queues, their threads and the reader.
            stream.push(k)
        loaded.stop(drain=drain)
    found, dropped = numbers(results), sum(x.stats().dropped for x in loaded.pipelines.values())
    assert found == list(range(10 - dropped)) and (dropped == 0) == drain


def test_a_target_outlives_its_own_streams_while_a_source_has_frames(reference):
    with chain() as loaded:
        first, _, last = loaded.pipelines.values()
        (stream,), results = add_streams(first, "a"), last.results(limit=None)
        last.add_stream(IterableStream("own", [100]))
        loaded.start()
        assert next(results).numpy() == 100 and not last.wait(0.02)
        for k in ALL:
            stream.push(k)
        stream.end()
        assert numbers(results) == ALL
        first.stop(), loaded.pipelines["b"].stop()
        with pytest.raises(PipelineError, match="start 'c' again first"):
            first.start()


def test_a_failed_frame_or_file_raises_in_its_place_downstream(reference):
    failing = StageBuilder("s").cpu(lambda x: 6 // int(x)).build()
    with Pipeline("c") as c, Pipeline("b") as b, Pipeline("a", [failing]) as a:
        a.link(b, autorun=True), b.link(c, autorun=True)
        a.add_stream(IterableStream("file", (int(x) for x in "102?")))
        results = c.results()
        assert a.start().wait(TIMEOUT)
    first, failed, second, ended = outcomes(results)
    assert (first, second) == (6, 3)
    assert isinstance(failed, ZeroDivisionError) and isinstance(ended, ValueError)


def test_a_stored_input_stays_with_its_frame_when_the_source_runs_ahead(reference):
    gate, ahead = Gate(), threading.Event()
    subtract = StageBuilder("s").cpu(np.subtract, inputs=["input", "early"]).build()
    with Pipeline("c", [subtract]) as c, Pipeline("b", [gate.stage()]) as b, Pipeline("a") as a:
        a.link(b, autorun=True), b.link(c, autorun=True), a.link(c, input="early")
        a.add_stream(IterableStream("file", range(5)))
        a.on("pipeline_stop", lambda event: ahead.set())
        results = c.results()
        a.start()
        assert ahead.wait(TIMEOUT)
        gate.opened.set()
    assert numbers(results) == [0] * 5


def test_queued_runs_each_read_the_feedback_of_the_one_before(reference):
    gate = Gate()
    add = StageBuilder("add").cpu(np.add, inputs=["input", "total"]).build()
    with Pipeline("b", [gate.stage(), add]) as b, Pipeline("a") as a:
        a.link(b, autorun=True), b.link(b, input="total"), b.set_input("total", 0)
        a.add_stream(IterableStream("file", range(1, 5)))
        results = b.results()
        assert a.start().wait(TIMEOUT)
        gate.opened.set()
    assert numbers(results) == [1, 3, 6, 10]


def wire(stack, links):
    """Link pipelines: `ab=x` makes `a` autorun `b` with the input `x`, and `ab-x` only sets it."""
    made = {id: stack.enter_context(Pipeline(id)) for x in links.split() for id in x[:2]}
    for source, target, mode, input in links.split():
        made[source].link(made[target], input=input, autorun=mode == "=")
    return made


@pytest.mark.parametrize(
    "links",
    [
        "al=i ar=i lb-u rb=v",
        "al=i ar=i lb=u rb=v",
        "ab=u ar=i rb=v",
        "al=i ar=i lc=i rc=i cb=u lb-v",
    ],
)
def test_unsynchronized_branches_do_not_start(reference, links):
    with ExitStack() as stack:
        made = wire(stack, links)
        for first in "ab":
            with pytest.raises(PortError, match="of another frame"):
                made[first].start()
        assert not any(x.running for x in made.values())


@pytest.mark.parametrize(
    "links", ["al=i ar=i lb=u rb=u", "ab-u ar=i rb=v", "ab=u cb-v", "ab=u cb=v", "ab=u bc=i cb-v"]
)
def test_synchronized_links_start(reference, links):
    with ExitStack() as stack:
        made = wire(stack, links)
        assert made["a"].start().running and made["b"].running


def test_a_branch_cannot_rejoin_while_it_runs(reference):
    with ExitStack() as stack:
        made = wire(stack, "al=i ar=i rb=v")
        made["a"].start()
        with pytest.raises(PortError, match="through both 'r' and 'l'"):
            made["l"].link(made["b"], input="u")


def test_a_written_result_keeps_the_pixel_aspect_of_its_frame(reference, tmp_path):
    frame = Frame.from_array(np.zeros((16, 32, 3), np.uint8), pixel_aspect=Fraction(4, 3))
    with chain() as loaded, VideoWriter(tmp_path / "a.mp4") as writer:
        first, _, last = loaded.pipelines.values()
        first.add_stream(IterableStream("file", [frame]))
        results = last.results()
        loaded.start()
        next(results).write(writer)
    assert VideoReader(tmp_path / "a.mp4").pixel_aspect == Fraction(4, 3)


def test_a_link_is_checked_against_stages_that_are_added_later(reference):
    with Pipeline("b") as b, Pipeline("a") as a:
        a.link(b, autorun=True)
        a.add_stage(StageBuilder("s").op("abs").output("other").build())
        a.add_stream(MediaStream("a"))
        with pytest.raises(PortError, match="no output 'output'"):
            a.start()
        assert not b.running
