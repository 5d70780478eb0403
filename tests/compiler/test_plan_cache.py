"""Plans are cached on disk, and a stale one is never used."""

import os
import shutil

import numpy as np
import pytest

import polytape as pt
from polytape._compiler import driver, plan_cache
from polytape._compiler.launch.serialize import decode_plan, encode_plan
from polytape._compiler.planner import Planner
from polytape._compiler.target import Options, Target
from polytape._plugins.extensions import plugin_candidates
from polytape._plugins.loader import installed
from polytape_cuda._dialect import DependentLaunchDialect
from tests.support import ROOT, batch, close, normal, open_engine, python, saved_spec, trainer


@pytest.fixture(autouse=True)
def planned(tmp_path, monkeypatch):
    """Use an empty cache, and list the graphs that are planned afresh, eager ops aside."""
    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path / "cache"))
    graphs = []

    def planner(graph, state, target, options):
        if not options.any_size:
            graphs.append(graph)
        return Planner(graph, state, target, options)

    monkeypatch.setattr(driver, "Planner", planner)
    return graphs


def test_a_warm_start_plans_nothing_and_gives_the_same_program(backend, planned):
    runs = []
    for _ in range(2):
        with open_engine(backend):
            step, data = pt.jit(trainer(6, 20, 3)[2]), batch(9, 6, 3)
            runs.append(([step(*data).item() for _ in range(3)], step.program(*data).kernels))
    assert len(planned) == 1 and runs[0] == runs[1]


def test_a_cached_plan_shows_the_source_lines_of_the_new_caller(planned):
    def first(x):
        return pt.exp(x)

    def second(x):
        return pt.exp(x)

    with open_engine("webgpu"):
        kernels = [pt.jit(function).program(normal(4)).kernels[0] for function in (first, second)]
    assert len(planned) == 1 and [k.origins[0].function for k in kernels] == ["first", "second"]


def test_graphs_specs_and_options_that_differ_do_not_share_a_plan(planned):
    x, table = normal(4, 4), normal(4, seed=1)
    functions = [
        lambda x: x * 2.0,
        lambda x: x * 3.0,
        lambda x: x * table,
        lambda x: x * table[::-1],
        lambda x: x.sum(0),
        lambda x: x.sum(1),
    ]
    for _ in range(2):
        for limits in ({}, {"threads": 16}):
            with open_engine("webgpu", limits=limits):
                for function in functions:
                    close(pt.jit(function)(x), function(x))
    assert len(planned) == 2 * len(functions)


def test_a_plan_with_a_user_s_op_is_not_cached(planned):
    for factor in (2, 3):

        @pt.op.elementwise(reference=lambda x: x)
        def scale(x, *, factor=factor):
            return x * factor

        with open_engine("webgpu"):
            close(pt.jit(scale)(normal(4)), normal(4) * factor)
    assert len(planned) == 2


def test_no_plan_is_cached_beside_a_third_party_s_candidates(planned, monkeypatch):
    def offer(body, spec):
        return []

    monkeypatch.setitem(installed().found, "candidates", [offer])
    with open_engine("webgpu"):
        for _ in range(2):
            pt.jit(pt.exp)(normal(4))
    assert len(planned) == 2


def test_a_damaged_plan_is_made_again(planned, tmp_path):
    for _ in range(2):
        with open_engine("webgpu"):
            close(pt.jit(pt.exp)(normal(4)), np.exp(normal(4)))
        for path in (tmp_path / "cache").iterdir():
            path.write_bytes(path.read_bytes()[:-1])
    assert len(planned) == 2


@pytest.mark.parametrize(("candidate", "field"), [("cublaslt", "handle"), (None, "tensor_maps")])
def test_library_calls_tensor_maps_and_folded_constants_survive_the_cache(candidate, field):
    def function(a, b):
        return pt.fft.fft((a @ b).astype(pt.float32)[4:] + pt.exp(pt.asarray(normal(1024))))

    x, spec = np.zeros((1024, 1024), np.float16), saved_spec("h100-cuda")
    graph = pt.jit(function).tape(x, x).graph
    target = Target(spec, DependentLaunchDialect, plugin_candidates(spec))
    before = Planner(graph, 0, target, Options(candidate=candidate)).plan()
    after = decode_plan(encode_plan(before, graph), graph)
    found, expected = (getattr(plan.dispatches[0].code, field) for plan in (after, before))
    assert found and found == expected
    assert before.constants and after.constants.keys() == before.constants.keys()
    for buffer, array in before.constants.items():
        np.testing.assert_array_equal(after.constants[buffer], array, strict=True)
    for new, old in zip(after.dispatches, before.dispatches, strict=True):
        assert vars(new) | {"code": new.code.name} == vars(old) | {"code": old.code.name}
    assert (after.buffers, after.memory) == (before.buffers, before.memory)


def test_no_plan_is_cached_if_the_code_changed_after_it_was_imported(planned, monkeypatch):
    monkeypatch.setattr(plan_cache, "IMPORTED_AT_NS", 0)
    monkeypatch.setattr(plan_cache, "_package_version", plan_cache._package_version.__wrapped__)
    with open_engine("webgpu"):
        for _ in range(2):
            pt.jit(pt.exp)(normal(4))
    assert len(planned) == 2


SOURCE_OF_EXP = """
import numpy as np, polytape as pt
with pt.Engine("webgpu"):
    print(pt.jit(pt.exp).program(np.ones(4, np.float32)).kernels[0].parts[0])
"""


@pytest.mark.slow
def test_a_change_to_the_compiler_s_source_invalidates_its_plans(tmp_path):
    shutil.copytree(ROOT / "core" / "polytape", tmp_path / "polytape")
    assert python("-c", SOURCE_OF_EXP, path=tmp_path).stdout.strip() == "exp: map"
    edited = tmp_path / "polytape" / "_templates" / "__init__.py"
    status = edited.stat()
    edited.write_text(edited.read_text().replace('"map"', '"new"'))
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.rmtree(edited.parent / "__pycache__", ignore_errors=True)
    assert python("-c", SOURCE_OF_EXP, path=tmp_path).stdout.strip() == "exp: new"
