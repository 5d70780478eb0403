import numpy as np
import pytest

import polytape as pt
from polytape_media import Audio
from polytape_pipeline import (
    IterableStream,
    Join,
    Pipeline,
    PipelineError,
    PortError,
    Queue,
    StageBuilder,
)
from polytape_pipeline._run.merging import ArrivalMerger
from tests.pipeline.support import X, add_streams, as_lists, record_events


def mixer(merged=True, how="sum", weights=None, **options):
    pipeline = Pipeline("p", [StageBuilder("each").op("multiplyScalar", 2).build()], **options)
    pipeline.add_stage(StageBuilder("mix").merge(how, weights).build(), merged=merged)
    pipeline.add_stage(StageBuilder("after").op("addScalar", 0.5).build())
    return pipeline


def timed(id, value, times):
    return IterableStream(id, [Audio(np.float32([value]), 1, time) for time in times], "audio")


def test_the_first_stream_leads_and_takes_the_latest_of_the_others(engine, monkeypatch):
    monkeypatch.setattr("polytape_pipeline._run.merging._LastFrame.is_silent", lambda *_: False)
    with mixer() as pipeline:
        (a, b), results = add_streams(pipeline, "a", "b"), pipeline.results()
        pipeline.start()
        for stream, value in [(b, 1), (a, 10), (a, 20), (b, 2), (b, 3)]:
            stream.push(value)
    found = [(x.stream, x.streams, x.numpy().item()) for x in results]
    assert found == [("b", ("b",), 2.5), ("b", ("a", "b"), 44.5), ("b", ("a", "b"), 46.5)]
    assert pipeline.latest("each", "a").numpy() == 40
    assert (pipeline.stats().completed, pipeline.stats().unmerged) == (5, 1)


def test_a_silent_leader_is_replaced_and_old_frames_age_out():
    over = set()
    latest = ArrivalMerger(over.__contains__, lambda: None)
    offers = [
        ("a", 0.00, "a"),
        ("b", 0.04, None),  # At least 50 ms.
        ("a", 0.10, "ab"),
        ("b", 0.39, None),  # Three intervals.
        ("b", 0.41, "ab"),
        ("a", 0.42, None),
        ("b", 1.00, "ab"),  # Four intervals.
        ("b", 1.10, "b"),
    ]
    for stream, now, expected in offers:
        merged = latest.offer(stream, stream, now)
        assert (merged and "".join(merged)) == expected, now
    over.add("b")
    assert list(latest.offer("a", "a", 1.11)) == ["a", "b"]


@pytest.mark.parametrize(
    ("unmatched", "expected"),
    [
        ("run", [(0, 22.5), (1, 2.5), (2, 22.5), (2.5, 20.5), (3, 2.5)]),
        ("drop", [(0, 22.5), (2, 22.5)]),
    ],
)
def test_a_join_matches_frames_by_timestamp(engine, unmatched, expected):
    with mixer(Join(0.01, unmatched=unmatched)) as pipeline:
        pipeline.add_stream(timed("a", 1, [0, 1, 2, 3]))
        pipeline.add_stream(timed("b", 10, [0.005, 1.995, 2.5]))
        assert [(x.time, x.numpy().item()) for x in pipeline.results()] == expected
    assert pipeline.stats().dropped == 5 - len(expected)


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_a_join_applies_backpressure_and_loses_nothing(reference, executor):
    stage = StageBuilder("each").cpu(np.copy, executor=executor).build()
    with Pipeline("p", [stage], queue=Queue(max_total_items=2)) as pipeline:
        pair = StageBuilder("pair").apply(lambda a, b: a - b, inputs=["stream_a", "stream_b"])
        pipeline.add_stage(pair.build(), merged=Join())
        for id, factor in (("a", 3), ("b", 1)):
            pieces = [Audio(np.float32(k * factor), 1, k) for k in range(300)]
            pipeline.add_stream(IterableStream(id, pieces))
        assert [x.numpy() for x in pipeline.results()] == list(range(0, 600, 2))


def test_a_join_waits_only_until_its_timeout(reference):
    with mixer(Join(timeout=0.01)) as pipeline:
        (a, _), results = add_streams(pipeline, "a", "b"), pipeline.results()
        pipeline.start()
        a.push(1)
        assert next(results).streams == ("a",)


def test_a_failed_merge_raises_in_a_stream_as_in_run_once(reference):
    with mixer(Join(), "weighted_average", {"a": 3}) as pipeline:
        assert as_lists(pipeline.run_once({"stream_a": X, "stream_b": -X})) == {
            "output": (X + 0.5).tolist()
        }
        with pytest.raises(PortError, match="same shape"):
            pipeline.run_once({"stream_a": X, "stream_b": X[:2]})
        errors = record_events(pipeline, "error")
        pipeline.add_stream(IterableStream("a", [Audio(X, 1, 0)]))
        pipeline.add_stream(timed("b", 1, [0]))
        with pytest.raises(PortError, match="same shape"):
            next(pipeline.results())
    assert [(x.kind, x.stage) for x in errors] == [("stage_error", "mix")]


@pytest.mark.parametrize("merged", [Join(), True])
def test_files_without_timestamps_are_joined_by_index(reference, merged):
    with mixer(merged) as pipeline:
        pipeline.add_stream(IterableStream("a", range(50)))
        pipeline.add_stream(IterableStream("b", range(50)))
        found = [(x.time, x.numpy()) for x in pipeline.results()]
    assert found == [(None, 4 * k + 0.5) for k in range(50)]


def test_a_file_is_not_merged_by_arrival_with_a_live_stream(reference):
    with mixer() as pipeline:
        add_streams(pipeline, "camera"), pipeline.add_stream(file := IterableStream("file", [1]))
        with pytest.raises(PipelineError, match="would skip frames of 'file'"):
            pipeline.start()
        pipeline.remove_stream("file"), pipeline.start()
        with pytest.raises(PipelineError, match="would skip frames of 'file'"):
            pipeline.add_stream(file)


def test_a_merge_does_not_guess_among_a_streams_values(reference):
    pipeline = Pipeline("p", [StageBuilder("halves").split(["a", "b"]).build()])
    pipeline.add_stage(StageBuilder("mix").merge().build(), merged=True)
    with pytest.raises(PortError, match="call one of a, b 'output'"):
        pipeline.run_once({"stream_x": X})


def test_invalid_merge_settings_give_a_clear_error(reference, caplog):
    with mixer(Join(), "weighted_average", {"stream_left": 1, "rigth": 2}) as pipeline:
        pipeline.add_stream(IterableStream("left", [1]))
        pipeline.add_stream(IterableStream("right", [1]))
        with pytest.raises(pt.UnknownNameError, match="did you mean 'right'"):
            pipeline.start()
        add_streams(pipeline, "live"), pipeline.start()
        assert "the stream 'rigth', which has not been added" in caplog.text
    with pytest.raises(TypeError, match="such as Join"):
        mixer(Join)


@pytest.mark.parametrize("inputs", [None, "stream_b", "b"])
def test_one_stream_is_never_substituted_for_another(reference, inputs):
    pipeline = Pipeline("p")
    pipeline.add_stage(StageBuilder("s").op("abs", inputs=inputs).build(), merged=True)
    with pytest.raises(PortError, match="stream_a"):
        pipeline.run_once({"stream_a": X} | ({} if inputs else {"stream_c": X}))
