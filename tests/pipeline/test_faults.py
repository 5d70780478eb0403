"""Executors, and failures while a pipeline runs. Nothing may hang or leak a thread."""

import itertools
import os
import signal
import threading
import time

import pytest

import polytape as pt
from polytape_pipeline import (
    IterableStream,
    MediaStream,
    Pipeline,
    PipelineError,
    Queue,
    StageBuilder,
)
from tests.pipeline.support import (
    TIMEOUT,
    Gate,
    X,
    add_streams,
    as_lists,
    outcomes,
    record_events,
    run,
)
from tests.support import open_engine, python


@pytest.fixture(autouse=True)
def no_thread_is_left(reference):
    before = set(threading.enumerate())
    yield
    assert not [x for x in set(threading.enumerate()) - before if x.name.startswith("polytape")]


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_each_executor_keeps_its_state_and_reports_a_step_that_raises(executor):
    seen = []

    def count(x, offset):
        seen.append(x)
        os.write(1, b"printing does no harm")
        return offset + len(seen) + 0 // int(x - 2)

    builder = StageBuilder("s").parameter("offset", 10).op("abs").cpu(count, executor=executor)
    with Pipeline("p", [builder.op("abs").build()]) as pipeline:
        pipeline.add_stream(IterableStream("a", range(4)))
        events = record_events(pipeline, ["error", "operation_error"])
        first, second, error, last = outcomes(pipeline.results())
        assert as_lists(pipeline.run_once(0)) == {"output": 15}
    assert (first, second, last) == (11, 12, 14) and isinstance(error, ZeroDivisionError)
    assert error.__notes__[-1] == "In the step count of the stage 's' of 'p'."
    assert [(x.kind, x.stage, x.operation, x.stream, x.error) for x in events] == [
        (kind, "s", "count", "a", error) for kind in ("operation_error", "stage_error")
    ]
    assert (pipeline.stats().failed, len(seen)) == (1, 0 if executor == "process" else 5)


def test_an_error_without_a_listener_is_logged_with_its_fused_step(caplog):
    stages = [StageBuilder("a").op("abs").build(), StageBuilder("b").apply(lambda x: x[2]).build()]
    with Pipeline("p", stages) as pipeline:
        pipeline.add_stream(IterableStream("a", [X, X[:1], -X]))
        assert [x.numpy() for x in pipeline.results(errors="skip")] == [3, 3]
    assert "In the step <lambda> of the stage 'b'" in caplog.text


def test_workers_run_concurrently_and_results_keep_their_order():
    together, order = threading.Barrier(3), []

    def meet(x):
        together.wait(TIMEOUT)
        time.sleep(0.002 * (2 - x % 3))
        return x

    builder = (
        StageBuilder("s").cpu(meet, executor="thread", workers=3).cpu(order.append, outputs=())
    )
    with Pipeline("p", [builder.build()]) as pipeline:
        pipeline.add_stream(IterableStream("a", range(12)))
        assert outcomes(pipeline.results()) == order == list(range(12))


def test_a_killed_worker_process_fails_one_frame_and_is_replaced():
    def work(x):
        if x == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    with Pipeline("p", [StageBuilder("s").cpu(work, executor="process").build()]) as pipeline:
        pipeline.add_stream(IterableStream("a", range(4)))
        events = record_events(pipeline, "error")
        old, error, new, same = outcomes(pipeline.results())
        os.kill(new, signal.SIGKILL)
        with pytest.raises(PipelineError, match="killed by signal 9"):
            pipeline.run_once(0)
        last = pipeline.run_once(0).numpy().item()
    assert f"process {old} was killed" in str(error) and events[0].error is error
    assert os.getpid() != old != new == same != last
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_an_unpicklable_function_is_rejected():
    lock = threading.Lock()
    with pytest.raises(pt.ArgumentError, match="use the executor 'thread'"):
        run(StageBuilder("s").cpu(lambda x: lock, executor="process"))


def test_a_listener_that_raises_is_reported_and_loses_no_frame(caplog):
    with Pipeline("p", [StageBuilder("s").build()]) as pipeline:
        pipeline.add_stream(IterableStream("a", range(3)))
        pipeline.on(["run_complete", "pipeline_error"], lambda event: 1 / 0)
        events = record_events(pipeline, ["run_complete", "error"])
        assert outcomes(pipeline.results()) == [0, 1, 2]
    assert [x.kind for x in events] == ["pipeline_error", "run_complete"] * 3
    assert caplog.text.count("a listener for pipeline_error failed") == 3


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("drain", [True, False])
def test_a_stop_in_mid_frame_is_reported_and_unblocks_the_producer(executor, drain):
    gate = Gate()
    with Pipeline(
        "p", [gate.stage(executor=executor), StageBuilder("s").op("abs").build()]
    ) as pipeline:
        stream = pipeline.add_stream(IterableStream("a", itertools.count()))
        results, events = (
            pipeline.results(limit=1),
            record_events(pipeline, ["pipeline_stop", "frame_dropped"]),
        )
        pipeline.start()
        full = 12 if executor == "inline" else 14
        while pipeline._lifecycle._input_queue._blocked == 0 or pipeline.stats().received < full:
            time.sleep(0.001)
        pipeline.on("stream_stop", lambda event: gate.opened.set())
        pipeline.stop(drain=drain)
    stats, dropped = pipeline.stats(), 0 if drain else full
    assert outcomes(results) == list(range(full - dropped)) and not stream.active
    assert (stats.received, stats.dropped, stats.pending) == (full, dropped, 0)
    assert [x.kind for x in events] == ["frame_dropped"] * dropped + ["pipeline_stop"]
    assert events[-1].details == {"pending": full - 1, "dropped": dropped}


def test_a_stuck_process_is_killed_at_the_timeout():
    stuck = StageBuilder("stuck").cpu(lambda x: time.sleep(1000), executor="process").build()
    pipeline = Pipeline("p", [stuck])
    (stream,), events = (
        add_streams(pipeline, "a"),
        record_events(pipeline, ["error", "frame_dropped"]),
    )
    pipeline.start()
    stream.push(X)
    with pytest.raises(PipelineError, match=r"no frame for 0\.3 s, in the stage 'stuck'"):
        pipeline.close(timeout=0.3)
    pipeline.close()
    assert [x.kind for x in events] == ["pipeline_error", "frame_dropped"]


def test_a_stuck_inline_step_does_not_hang_a_stop(monkeypatch):
    monkeypatch.setattr("polytape_pipeline._run.lifecycle._GRACE", 0.01)
    pipeline = Pipeline("p", [(gate := Gate()).stage()])
    (stream,), results = add_streams(pipeline, "a"), pipeline.results()
    pipeline.start()
    gate.hold(stream)
    with pytest.raises(PipelineError, match="in the stage 'gate'"):
        pipeline.stop(timeout=0.01)
    assert [type(x) for x in outcomes(results)] == [PipelineError]
    gate.opened.set()
    pipeline.close()


@pytest.mark.parametrize(
    "where", ["pipeline_start", "stream_start", "tensor_update", "run_complete", "step"]
)
def test_a_pipeline_can_be_closed_from_its_own_callbacks(where):
    def step(x):
        return (where == "step" and pipeline.close()) or x

    pipeline = Pipeline("p", [StageBuilder("s").cpu(step, executor="thread").build()])
    pipeline.add_stream(IterableStream("a", itertools.count()))
    events = record_events(pipeline, ["error", "pipeline_stop"])
    if where != "step":
        pipeline.on(where, lambda event: pipeline.close())
    found = outcomes(pipeline.results())
    pipeline.close()
    assert found == list(range(len(found))) and [x.kind for x in events] == ["pipeline_stop"]


def test_a_stream_that_fails_raises_after_its_frames():
    with Pipeline("p") as pipeline:
        pipeline.add_stream(IterableStream("a", (1 // k for k in (1, -1, 0))))
        events = record_events(pipeline, "error")
        *frames, error = outcomes(pipeline.results())
    assert frames == [1, -1] and [(x.kind, x.error) for x in events] == [("stream_error", error)]


def test_a_failed_start_is_rolled_back():
    class Missing(MediaStream):
        def start_capture(self):
            raise OSError("no camera")

    stopped = []
    stage = StageBuilder("s").asset("a", b"1").on_stop(stopped.append).build()
    with Pipeline("p", [stage]) as pipeline:
        (good,), events = add_streams(pipeline, "good"), record_events(pipeline, "error")
        pipeline.add_stream(Missing("bad"))
        with pytest.raises(OSError, match="no camera"):
            pipeline.start()
        assert not (pipeline.running or good.active or pipeline.assets.holders("a"))
        assert [x.kind for x in events] == ["stream_error", "pipeline_error"] and stopped == [
            pipeline
        ]
        pipeline.remove_stream("bad")
        assert pipeline.start().running


def test_a_failed_autorun_is_an_error_of_its_pipeline():
    with Pipeline("b", [StageBuilder("s").input(shape=[1]).build()]) as b, Pipeline("a") as a:
        events = record_events(b, "error")
        a.link(b, autorun=True)
        a.run_once(X)
        b.start()
        a.run_once(X)
    assert [x.kind for x in events] == ["stage_error", "pipeline_error"]


def test_python_exits_with_a_pipeline_still_running(backend):
    code = f"""
import itertools, polytape as pt
from polytape_pipeline import IterableStream, Pipeline, StageBuilder
stage = StageBuilder("s").op("abs").cpu(lambda x: x, executor="process").op("abs").build()
pipeline = Pipeline("p", [stage], device="{backend}")
pipeline.add_stream(IterableStream("a", itertools.count()))
print(next(pipeline.results()).numpy())
"""
    open_engine(backend).close()
    done = python("-c", code)
    assert (done.returncode, done.stdout) == (0, "0\n") and "Traceback" not in done.stderr


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_a_step_can_push_into_its_own_full_queue(executor):
    def step(x):
        for k in range(3 * (x == 0)):
            assert stream.push(k + 1)
        return x

    stage = StageBuilder("s").cpu(step, executor=executor).build()
    with Pipeline("p", [stage], queue=Queue(max_total_items=1)) as pipeline:
        (stream,), results = add_streams(pipeline, "a"), pipeline.results()
        pipeline.start()
        stream.push(0)
        assert [next(results).numpy() for _ in range(4)] == [0, 1, 2, 3]


def test_the_reader_can_remove_a_stream_whose_producer_is_blocked():
    with Pipeline("p", queue=Queue(max_total_items=1)) as pipeline:
        pipeline.add_stream(IterableStream("a", itertools.count()))
        results, errors = pipeline.results(limit=1), record_events(pipeline, "error")
        pipeline.start()
        while pipeline.stats().received < 4:
            time.sleep(0.001)
        pipeline.remove_stream("a")
        assert outcomes(results) == [0, 1, 2, 3] and not errors


def test_ctrl_c_during_a_close_drops_the_rest(monkeypatch):
    pipeline = Pipeline("p", [(gate := Gate()).stage()])
    (stream,) = add_streams(pipeline, "a")
    pipeline.start()
    gate.hold(stream), stream.push(1)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(
            pipeline._lifecycle.done, "wait", lambda _: signal.default_int_handler(2, None)
        )
        pipeline.close()
    gate.opened.set()
    assert pipeline.wait(TIMEOUT) and pipeline.stats().dropped == 2


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)"])
def test_python_exits_while_producers_and_readers_are_blocked(ending):
    """One pipeline is blocked on its reader, its stream on the queue, and another on frames."""
    code = f"""
import itertools, time
from polytape_pipeline import IterableStream, MediaStream, Pipeline, StageBuilder
stage = StageBuilder("s").op("abs").cpu(abs, executor="thread", workers=2).build()
first = Pipeline("first", [stage])
second = Pipeline("second", [StageBuilder("s").on_stop(lambda _: print("stopped")).build()])
first.link(second, autorun=True)
first.add_stream(IterableStream("a", itertools.count())), second.add_stream(MediaStream("b"))
results = first.results(limit=1)
second.start(), first.start()
while first.stats().pending < 10:
    time.sleep(0.001)
{ending}
"""
    done = python("-W", "error", "-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (3 * bool(ending), "stopped\n", "")
