import os
from unittest.mock import Mock

import pytest

import polytape as pt
from polytape._base.dtypes import Spec
from polytape._base.registry import registry
from polytape._compiler.tuning import autotune, benchmark
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._tape.graph import single
from polytape._templates.elementwise import per_element_part
from polytape.kernel import Candidate
from tests.support import close, normal, open_engine, saved_spec


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path))
    return DiskCache()


@pytest.fixture
def clock(monkeypatch):
    """Each candidate that is timed is faster than the one before."""
    timed = []

    def stopwatch(device, launches):
        device.prepare(launches)()
        timed.append(launches)
        return Mock(**{"runs.return_value": 1, "seconds.return_value": 1 / len(timed)})

    monkeypatch.setattr(benchmark, "Stopwatch", stopwatch)
    return timed


def tuned(x):
    function = pt.jit(lambda x: x.sum(1), tune="full")
    close(function(x), x.sum(1))
    return function.program(x)


def test_the_fastest_is_kept_and_remembered(backend, clock, cache):
    def chosen():
        with open_engine(backend, limits={"cpu": False}):
            program = tuned(normal(4, 64))
            return program.kernels[0].parts, program.candidates

    parts, offered = chosen()
    assert parts == (f"sum: {offered[-1]}",) and len(clock) == len(offered) > 1
    assert chosen()[0] == parts and len(clock) == len(offered)
    for *_, path in cache.entries():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert chosen()[0] == parts and len(clock) == 2 * len(offered)


@pytest.mark.parametrize(("estimate", "timed"), [(1.05, 2), (2.0, 0)])
def test_quick_tuning_compiles_only_what_the_cost_model_cannot_rule_out(
    gpu, clock, estimate, timed
):
    def offer(body):
        def row_sums(fused, flats):
            sums = [sum(fused.at(body.inputs[0], i * 8 + j) for j in range(8)) for i in flats]
            fused.store(body.outputs[0], flats, sums)

        parts = (per_element_part(body, 1 << 18, gpu.limits, row_sums),)
        first = Candidate("first", parts, preferred=True, estimate=1.0)
        return [first, Candidate("second", parts, estimate=estimate)]

    gpu.context.compiler.plugin_candidates = offer
    pt.jit(lambda x: x.sum(1), tune="quick").program(normal(1 << 18, 8))
    assert len(clock) == timed


@pytest.mark.parametrize(
    ("vectors", "rows", "is_tuned"), [(1, 8192, False), (1, 128256, True), (16, 8192, True)]
)
def test_quick_tuning_leaves_a_gemv_that_fits_the_cache_alone(vectors, rows, is_tuned):
    operands = [Spec(shape, pt.bfloat16) for shape in ((vectors, 2048), (2048, rows))]
    body = single(registry["matmul"], operands, {})
    assert autotune._is_worth_tuning(body, "quick", saved_spec("h100-cuda")) == is_tuned


def test_a_fast_candidate_that_is_wrong_loses(gpu, clock, caplog):
    def offer(body):
        def first_column(fused, flats):
            fused.store(body.outputs[0], flats, [fused.load(body.inputs[0], i * 64) for i in flats])

        return [Candidate("wrong", (per_element_part(body, 4, gpu.limits, first_column),))]

    gpu.context.compiler.plugin_candidates = offer
    assert "wrong" in tuned(normal(4, 64)).candidates
    assert "wrong gave other results" in caplog.text


def test_a_candidate_may_round_to_another_half_on_the_way_to_a_float32(gpu, clock, caplog):
    function = pt.jit(lambda x: x.sum(1).astype(pt.float16).astype(pt.float32), tune="full")
    function.program(normal(16384, 64))
    assert len(clock) > 1 and "other results" not in caplog.text


def test_half_inputs_do_not_excuse_a_float32_sum_that_is_off(gpu, clock, caplog):
    def offer(body):
        def nearly(fused, flats):
            sums = [sum(fused.at(body.inputs[0], i * 8 + j) for j in range(8)) for i in flats]
            fused.store(body.outputs[0], flats, [total * 1.005 for total in sums])

        return [Candidate("nearly", (per_element_part(body, 4, gpu.limits, nearly),))]

    gpu.context.compiler.plugin_candidates = offer
    pt.jit(lambda x: x.astype(pt.float32).sum(1), tune="full").program(normal(4, 8).astype("f2"))
    assert "nearly gave other results" in caplog.text


def test_two_bodies_under_one_name_get_their_own_kernels(backend):
    for factor in (2, 3):

        @pt.op.elementwise(reference=lambda x: x)
        def scale(x, *, factor=factor):
            return x * factor

        with open_engine(backend):
            close(scale(normal(4)), normal(4) * factor)


def test_the_disk_cache_is_bounded_and_drops_the_least_used(tmp_path):
    cache = DiskCache(max_bytes=1000)
    (tmp_path / "notes.txt").write_text("not ours")
    for i in range(10):
        cache.put(str(i), bytes(268))
        os.utime(cache._path(str(i)), (i, i))
        cache.get("0")
    assert [i for i in range(10) if cache.get(str(i))] == [0, 8, 9]
    cache.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_cache_that_cannot_be_written_is_a_miss(tmp_path):
    (tmp_path / "file").write_text("")
    cache = DiskCache(tmp_path / "file" / "cache")
    cache.put("key", b"data")
    assert cache.get("key") is None and cache.entries() == []
