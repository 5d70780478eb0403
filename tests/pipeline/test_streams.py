import asyncio
import itertools
import sys
import threading
import time

import numpy as np
import pytest

import polytape as pt
from polytape_media import Audio, Frame, VideoReader, VideoWriter
from polytape_pipeline import (
    IterableStream,
    MediaStream,
    Pipeline,
    PipelineError,
    PortError,
    Queue,
    StageBuilder,
)
from tests.pipeline.support import TIMEOUT, Gate, X, add_streams, as_lists, numbers, record_events
from tests.support import close


def scale(id, factor):
    return StageBuilder(id).op("multiplyScalar", factor).build()


@pytest.mark.parametrize(
    ("queue", "expected", "reason"),
    [
        (Queue("latest_only"), [0, 14, 4], "replaced"),
        (Queue("latest_n", max_items_per_stream=2), [0, 13, 3, 14, 4], "replaced"),
        (Queue("drop_on_overrun", max_total_items=3), [0, 11, 1, 12], "overrun"),
        (Queue("process_all"), [0, 11, 1, 12, 2, 13, 3, 14, 4], None),
        (Queue("batched"), [0, 11, 1, 12, 2, 13, 3, 14, 4], None),
    ],
)
def test_each_strategy_drops_the_documented_frames(reference, queue, expected, reason):
    with Pipeline("p", [(gate := Gate()).stage()], queue=queue) as pipeline:
        (a, b), drops = add_streams(pipeline, "a", "b"), record_events(pipeline, "frame_dropped")
        results = pipeline.results()
        pipeline.start()
        gate.hold(a)
        taken = [stream.push(k + 10 * (stream is b)) for k in range(1, 5) for stream in (b, a)]
        gate.opened.set()
    assert numbers(results) == expected
    assert taken.count(False) == (5 if reason == "overrun" else 0)
    stats, lost = pipeline.stats(), 9 - len(expected)
    assert (stats.received, stats.completed, stats.dropped, stats.pending) == (9, 9 - lost, lost, 0)
    assert [x.details["reason"] for x in drops] == [reason] * lost
    assert sum(stats.dropped_by_stream.values()) == lost


@pytest.mark.parametrize("strategy", ["process_all", "latest_only"])
def test_a_producer_blocks_unless_its_frames_may_be_dropped(reference, strategy):
    queue = Queue(strategy, max_total_items=1)
    with Pipeline("p", [(gate := Gate()).stage()], queue=queue) as pipeline:
        (stream,), results = (
            add_streams(pipeline, "a", live=strategy == "process_all"),
            pipeline.results(),
        )
        pipeline.start()
        gate.hold(stream)
        stream.push(1)
        (producer := threading.Thread(target=stream.push, args=[2])).start()
        producer.join(0.1)
        assert producer.is_alive()
        gate.opened.set()
        producer.join()
    assert numbers(results) == [0, 1, 2]


def test_a_batch_waits_until_it_is_full_or_old(reference):
    with Pipeline("p", queue=Queue("batched", batch_size=3, max_age=TIMEOUT)) as pipeline:
        (stream,), results = add_streams(pipeline, "a"), pipeline.results()
        pipeline.start()
        stream.push(0), stream.push(1), time.sleep(0.05)
        assert pipeline.stats().completed == 0
        stream.push(2), stream.push(3)
        assert numbers(itertools.islice(results, 3)) == [0, 1, 2]
        stream.end()
        assert numbers(results) == [3]
    with Pipeline("p", queue=Queue("batched", batch_size=3, max_age=0.01)) as pipeline:
        (stream,), results = add_streams(pipeline, "a"), pipeline.results()
        pipeline.start()
        stream.push(7)
        assert next(results).numpy() == 7


@pytest.mark.parametrize("kind", [np.asarray, pt.asarray, Frame.from_array])
def test_a_batch_can_be_stacked_into_one_run(engine, kind):
    queue = Queue("batched", batch_size=2, max_age=TIMEOUT, stack=True)
    frames = [kind(np.full((2 + (k == 3), 2, 3), k, np.uint8)) for k in range(5)]
    with Pipeline("p", [scale("double", 2)], queue=queue) as pipeline:
        pipeline.add_stream(IterableStream("a", frames))
        found = [
            (x.index, len(x.times), x.numpy()[:, 0, 0, 0].tolist()) for x in pipeline.results()
        ]
    assert found == [(0, 2, [0, 2]), (2, 1, [4]), (3, 1, [6]), (4, 1, [8])]


@pytest.mark.slow
def test_100_000_frames_from_four_threads_arrive_in_order_in_constant_memory(reference):
    count, seen, sizes = 25_000, dict.fromkeys("abcd", 0), []
    with Pipeline("p", [StageBuilder("s").op("addScalar", 0.5).build()]) as pipeline:
        for id in seen:
            pipeline.add_stream(IterableStream(id, (np.float32([k]) for k in range(count))))
        for number, result in enumerate(pipeline.results(), 1):
            assert result.index == result.numpy()[0] - 0.5 == seen[result.stream]
            seen[result.stream] += 1
            if number in (10_000, 99_000):
                sizes.append((sys.getallocatedblocks(), reference.memory().peak_bytes))
    assert set(seen.values()) == {count} and pipeline.stats().dropped == 0
    assert sizes[1][0] - sizes[0][0] < 5000 and sizes[1][1] < 1 << 14


def test_large_frames_reuse_staging_buffers_without_corruption(engine, monkeypatch):
    monkeypatch.setattr("polytape_pipeline._run.staging._PARALLEL_COPY_BYTES", 1000)
    blocks, pinned = [], engine.pinned
    monkeypatch.setattr(engine, "pinned", lambda *given: (blocks.append(given), pinned(*given))[1])
    buffer = np.empty((256, 600), np.uint8)[:, ::2]

    def frames():
        for k in range(60):
            buffer[:] = k
            yield buffer

    stages = [StageBuilder("same").build(), StageBuilder("sum").apply(pt.sum).build()]
    with Pipeline("p", stages) as pipeline:
        pipeline.add_stream(IterableStream("a", frames()))
        first = []
        pipeline.on("run_complete", lambda event: first.append(first or pipeline.latest("same")))
        assert numbers(pipeline.results()) == [k * buffer.size for k in range(60)]
    assert not first[0].numpy().any() and len(blocks) < 20
    assert "polytape-copy" not in [x.name for x in threading.enumerate()]


def test_a_stream_without_copy_shares_its_memory(engine):
    (frame := engine.pinned(100_000, pt.uint8)).fill(1)
    with Pipeline(
        "p", [StageBuilder("same").build(), StageBuilder("s").apply(pt.sum).build()]
    ) as p:
        p.add_stream(IterableStream("a", [frame], copy=False))
        assert numbers(p.results()) == [100_000] and np.shares_memory(
            p.latest("same").numpy(), frame
        )


def test_results_can_be_awaited(reference):
    async def main():
        with Pipeline("p", [scale("double", 2)]) as pipeline:
            (stream,), results = add_streams(pipeline, "a"), pipeline.results()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.01)
            producer = asyncio.to_thread(
                lambda: ([stream.push(k) for k in range(50)], stream.end())
            )
            task = asyncio.create_task(producer)
            found = [result async for result in results]
            await task
            return numbers(found)

    assert asyncio.run(main()) == list(range(0, 100, 2))


def test_no_result_is_silently_missed(reference):
    with Pipeline("p") as pipeline:
        pipeline.add_stream(IterableStream("a", range(3)))
        add_streams(pipeline, "open")
        pipeline.start()
        with pytest.raises(PipelineError, match="before start"):
            pipeline.results()
        pipeline.stop()
        with pytest.raises(PipelineError, match="has stopped"):
            next(pipeline.results())
        pipeline.remove_stream("open")
        both = pipeline.results(limit=None), pipeline.results()
        assert pipeline.start().wait(TIMEOUT) and not pipeline.running
        assert [numbers(results) for results in both] == [[0, 1, 2]] * 2


def test_an_abandoned_iterator_does_not_block_the_pipeline(reference):
    with Pipeline("p") as pipeline:
        pipeline.add_stream(IterableStream("a", range(100)))
        for _ in pipeline.results():
            break
        assert pipeline.wait(TIMEOUT) and pipeline.stats().completed == 100


@pytest.mark.parametrize(
    ("type", "given", "expected"),
    [
        ("audio", np.int16([-32768, 16384]), np.float32([-1, 0.5])),
        ("audio", np.uint16([0, 49152]), np.float32([-1, 0.5])),
        ("audio", np.int8([-128, 64]), np.float32([-1, 0.5])),
        ("audio", np.uint8([0, 192]), np.float32([-1, 0.5])),
        ("audio", np.array([-7, 9], ">i4"), np.float32([-7, 9])),
        ("video", np.uint8([0, 192]), np.uint8([0, 192])),
        ("screen", [0.5], np.float32([0.5])),
    ],
)
def test_only_audio_streams_turn_integers_into_samples(reference, type, given, expected):
    with Pipeline("p") as pipeline:
        pipeline.add_stream(IterableStream("a", [given], type))
        np.testing.assert_array_equal(next(pipeline.results()).numpy(), expected, strict=True)


def test_frames_keep_their_timestamps(reference):
    image = Frame.from_array(np.zeros((2, 2), np.uint8), time=0.01)
    with Pipeline("p") as pipeline:
        pipeline.add_stream(IterableStream("a", [image, Audio(X, 8000, 0.02), X], realtime=True))
        times = [result.time for result in pipeline.results()]
    assert times[:2] == [0.01, 0.02] and times[2] >= 0.01


def test_selective_stages_and_the_latest_output_of_each(reference):
    with Pipeline("p", keep=["only", "all"]) as pipeline:
        pipeline.add_stage(scale("only", 2), include="a", exclude="a")
        pipeline.add_stage(scale("but", 3), exclude=["a", "b"])
        pipeline.add_stage(scale("all", 5))
        streams, results = add_streams(pipeline, "a", "b", "c"), pipeline.results()
        pipeline.start()
        for stream in streams:
            stream.push(1)
    assert numbers(results) == [10, 5, 15]
    assert numbers(
        [pipeline.latest("only"), pipeline.latest("all", "b"), pipeline.latest("all")]
    ) == [2, 5, 15]
    assert pipeline.latest("only", "b") is None
    with pytest.raises(pt.ArgumentError, match="add it to keep"):
        pipeline.latest("but")


def test_connections_order_the_stages_and_skip_those_after_a_bypassed_one(reference):
    with Pipeline("p") as pipeline:
        pipeline.add_stage(
            StageBuilder("sum").apply(lambda *x: sum(x), inputs=["a", "b", "input"]).build()
        )
        pipeline.add_stage(scale("left", 10), exclude="skipped")
        pipeline.add_stage(
            StageBuilder("right").cpu(lambda x: (-x, x * 100), outputs=["no", "yes"]).build()
        )
        pipeline.connect("left", "sum", input="a")
        with pytest.raises(PortError, match="name one"):
            pipeline.connect("right", "sum", input="b")
        pipeline.connect("right", "sum", output="yes", input="b")
        with pytest.raises(PortError, match="cycle"):
            pipeline.connect("sum", "left")
        close(pipeline.run_once(X)["output"], 111 * X)
        for id in ("skipped", "whole"):
            pipeline.add_stream(IterableStream(id, [2.0]))
        assert [(x.stream, *numbers([x])) for x in pipeline.results()] == [("whole", 222)]
        pipeline.add_stage(StageBuilder("mix").merge().build(), merged=True)
        with pytest.raises(PortError, match="both connections and a merged stage"):
            pipeline.run_once(X)


def test_links_set_an_input_or_queue_a_run(engine):
    add = StageBuilder("add").apply(pt.add, inputs=["input", "bias"]).build()
    with Pipeline("b", [add]) as b, Pipeline("a", [scale("double", 2)]) as a:
        a.link(b, input="bias")
        a.run_once(X)
        assert as_lists(b.run_once(X)) == {"output": [3, 6, 9, 12]}
        assert as_lists(b.run_once({"input": X, "bias": -X})) == {"output": [0] * 4}
        a.link(b, autorun=True)
        with pytest.raises(PortError, match="run each other"):
            b.link(a, autorun=True)
        results = b.results(limit=None)
        b.start()
        a.add_stream(IterableStream("s", [Audio(np.float32([k]), 1, k) for k in range(30)]))
        assert a.start().wait(TIMEOUT)
        b.stop()
        assert [(x.time, x.numpy()[0]) for x in results] == [(k, 4 * k) for k in range(30)]
        with pytest.raises(PortError, match="is missing"):
            b.run_once()


def test_hooks_and_events_come_in_order(reference):
    log = []

    class Camera(MediaStream):
        def start_capture(self):
            log.append("start_capture")

        def stop_capture(self):
            log.append("stop_capture")

    builder = StageBuilder("s").asset("a", "text").op("abs").cpu(np.copy)
    builder.on_start(lambda p: log.append(p.assets.text("a"))).on_stop(
        lambda p: log.append("on_stop")
    )
    pipeline = Pipeline("p", [builder.build()], benchmark=True, stall_threshold=TIMEOUT)
    pipeline.on("*", lambda event: log.append(event.kind))
    events, camera = record_events(pipeline), pipeline.add_stream(Camera("camera", name="Front"))
    with pytest.raises(PipelineError, match="has not started"):
        camera.push(X)
    assert pipeline.start().start().running and camera.active
    camera.push(X), camera.end()
    assert pipeline.wait(TIMEOUT) and not camera.active
    pipeline.close(), pipeline.close()
    assert log == [
        *(
            "text",
            "pipeline_start",
            "stream_start",
            "start_capture",
            "tensor_update",
            "stage_start",
        ),
        *("operation_start", "operation_start", "operation_complete", "operation_complete"),
        *("stage_complete", "run_complete", "benchmark"),
        *("stop_capture", "stream_stop", "on_stop", "pipeline_stop"),
    ]
    assert all(x.pipeline == "p" and abs(x.time - time.time()) < TIMEOUT for x in events)
    complete = next(x for x in events if x.kind == "run_complete")
    assert list(complete.details["stages"]) == ["s"] and complete.details["result"].index == 0
    with pytest.raises(PipelineError, match="is closed"):
        pipeline.run_once(X)


def test_streams_can_be_added_removed_and_shared_while_running(reference):
    with Pipeline("a") as a, Pipeline("b", [scale("double", 2)]) as b:
        shared = b.add_stream(a.add_stream(MediaStream("shared")))
        both = a.results(), b.results()
        a.start(), b.start()
        late = a.add_stream(MediaStream("late"))
        shared.push(1), late.push(2)
        a.remove_stream("shared"), late.end()
        assert a.wait(TIMEOUT) and shared.push(3)
        with pytest.raises(PipelineError, match="stop it to change"):
            b.remove_stage("double")
    assert [numbers(x) for x in both] == [[1, 2], [2, 6]] and not shared.push(4)


def test_latency_and_stalls_are_counted(reference):
    slow = StageBuilder("slow").cpu(lambda x: time.sleep(0.02), outputs=()).build()
    with Pipeline("p", [scale("double", 2), slow], stall_threshold=0.01) as pipeline:
        pipeline.add_stream(IterableStream("a", range(3)))
        stalls = record_events(pipeline, "stall")
        assert numbers(pipeline.results()) == [0, 2, 4]
    stats = pipeline.stats()
    assert stats.stalls == len(stalls) == 3 and stats.longest_stall >= 0.02
    assert list(stats.stages) == ["double", "slow"]
    assert stats.latency.max >= stats.stages["slow"].p99 >= stats.stages["slow"].p50 >= 0.02


def test_a_removed_stream_leaves_nothing_behind(reference):
    with Pipeline("p", [StageBuilder("s").op("abs").output(history=2).build()]) as pipeline:
        (last,), results, live = add_streams(pipeline, "last"), pipeline.results(), []
        pipeline.start()
        for id in "abca":
            pipeline.add_stream(MediaStream(id)).push(1.0)
            pipeline.remove_stream(id), last.push(1.0)
            result, _ = next(results), next(results)
            assert (result.index, as_lists(result)) == (0, {"output": [0, 1]})
            assert pipeline.latest("s", id) is None
            live.append(len(pipeline.programs()))
    assert live == [1] * 4


def test_a_started_file_cannot_be_shared_and_standing_inputs_persist(reference):
    add = StageBuilder("add").apply(pt.add, inputs=["input", "bias"]).build()
    with Pipeline("b", [add]) as b, Pipeline("a") as a:
        with pytest.raises(PortError, match="reads 'bais'"):
            a.link(b, input="bais")
        b.set_input("bias", 100)
        b.add_stream(a.add_stream(IterableStream("file", itertools.count())))
        held = a.results(limit=1)
        a.start()
        with pytest.raises(PipelineError, match="would miss its first frames"):
            b.start()
        a.stop(), held.close(), a.remove_stream("file"), b.remove_stream("file")
        a.link(b, autorun=True)
        results = b.results()
        b.start()
        for k in range(3):
            a.run_once(k)
            assert next(results).numpy() == 100 + k
        b.clear_inputs()
        with pytest.raises(PortError, match="'bias' is missing"):
            b.run_once(1)


def test_frames_without_timestamps_are_written_consecutively(reference, tmp_path):
    queue = Queue("batched", batch_size=2, stack=True)
    with Pipeline("p", queue=queue) as pipeline, VideoWriter(tmp_path / "a.mp4", 25) as writer:
        pipeline.add_stream(IterableStream("a", [np.full((16, 16, 3), x) for x in (-9, 99.6, 300)]))
        for result in pipeline.results():
            result.write(writer)
    frames = list(VideoReader(tmp_path / "a.mp4"))
    assert [25 * x.time for x in frames] == [0, 1, 2]
    np.testing.assert_allclose([x.to_rgb().numpy().mean() for x in frames], [0, 100, 255], atol=2)
