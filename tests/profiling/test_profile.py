import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from polytape.plugin import recorded_as
from tests.support import UNCHAINED, normal, open_engine


@pytest.fixture(scope="module")
def opened():
    """An engine without persistent kernels, so that each stage is a launch on any GPU."""
    with open_engine("webgpu", limits=UNCHAINED) as engine:
        yield engine


def kernels(function, *arguments):
    return pt.jit(function).program(*arguments).kernels


def squared(x):
    return x @ x


def gradient(x):
    x.requires_grad = True
    squared(x).sum().backward()
    return x.grad


def test_origins_name_the_forward_line_and_survive_a_file(opened):
    tape = pt.jit(gradient).tape(normal(8, 8))
    place = ("test_profile.py", squared.__code__.co_firstlineno + 1, "squared")
    kept, bare = (opened.compile(tape.to_bytes(origins=x)).kernels for x in (True, False))
    assert {kernel.origins[0] for kernel in kept if kernel.flops} == {(*place, True)}
    assert not any(kernel.origins for kernel in bare)
    assert [kernel.source for kernel in kept] == [kernel.source for kernel in bare]


def test_an_importer_names_its_commands_and_the_verifier_checks_names(opened):
    tape = pt.jit(recorded_as("node\n1")(squared)).tape(normal(2, 2))
    (command,) = pt.Tape.from_bytes(tape.to_bytes()).graph.commands
    assert str(command.origin) == "node?1"
    for change in ({"file": "a/b.py"}, {"function": "\x1b"}, {"function": "f" * 201}):
        commands = (dataclasses.replace(command, origin=command.origin._replace(**change)),)
        broken = dataclasses.replace(tape, graph=dataclasses.replace(tape.graph, commands=commands))
        with pytest.raises(pt.TapeError, match="origin"):
            pt.Tape.from_bytes(broken.to_bytes())


def test_the_roofline_counts_only_the_elements_that_are_accessed(opened):
    table, rows = pt.zeros((1000, 16)), np.array([3, 5], np.int32)
    (read,) = kernels(lambda i: table[i % 1000], rows)
    (write,) = kernels(lambda i, x: table.__setitem__(i % 1000, x), rows, normal(2, 16))
    assert read.bytes == write.bytes == 8 + 2 * 128
    (product,) = kernels(pt.matmul, normal(4, 8), normal(8, 2))
    assert (product.bytes, product.flops) == (4 * (32 + 16 + 8), 2 * 4 * 8 * 2)
    causal = kernels(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), normal(4, 8)
    )
    assert sum(kernel.flops for kernel in causal) == 2 * 10 * 16


def test_each_store_has_its_reason(opened):
    first, second = kernels(lambda x: x @ x @ x, normal(16, 16))
    assert first.stores[0].reason == "a matmul reads each element of its operands many times"
    assert second.stores[0].reason == "a result"


def test_a_profile_times_identical_launches_once_and_has_no_effects(opened, tmp_path):
    seen, w, total = [], pt.asarray(normal(24, 24)), pt.zeros((3, 24))

    @pt.op.host(rule=lambda x: x, effects=True)
    def note(x):
        seen.append(x)
        return x

    def step(x):
        folded = w @ w
        for _ in range(4):
            x = x @ folded
        total.assign(total + note(x))

    program = pt.jit(step).program(normal(3, 24))
    profile = program.profile(normal(3, 24))
    assert not seen and not total.numpy().any()
    assert profile[0].prologue and profile[3].same_as == profile[2].same_as
    assert [record.seconds for record in profile if record.kind == "host"] == [None]
    assert all(record.floor_seconds for record in profile if record.kind != "host")
    assert all(word in str(profile) for word in ("[prologue]", "[host]", "from test_profile.py"))
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") in ("kernel", "host") for event in events) == len(profile)
    with pytest.raises(pt.ShapeError):
        program.profile(normal(2))


def test_a_profile_names_the_ops_that_are_fused_into_a_matmul(opened):
    profile = pt.jit(lambda x: pt.tanh(x @ x)).program(normal(8, 8)).profile()
    assert profile[0].ops == ("matmul", "tanh") and "fuses matmul, tanh" in str(profile)


def test_profiling_does_not_change_the_memory_statistics():
    with open_engine("opencl") as engine:
        x = pt.asarray(normal(4096))
        program = pt.jit(lambda x: x + 1).program(x)
        program(x)
        before = engine.memory()
        program.profile(x)
        assert dataclasses.replace(engine.memory(), allocations=before.allocations) == before


def test_a_host_step_is_timed_without_its_first_call_and_on_the_same_state(monkeypatch):
    seen = []

    @pt.op.host(rule=lambda x: x)
    def slow_at_first(x):
        seen.append(x.tolist())
        return x + 1

    clock = SimpleNamespace(perf_counter=lambda: len(seen) + 100 * bool(seen))
    monkeypatch.setattr("polytape._profiling.timer.time", clock)
    with open_engine("webgpu", strict=False):
        state = pt.zeros(3)
        profile = pt.jit(lambda: state.assign(slow_at_first(state))).program().profile()
        assert [record.seconds for record in profile if record.kind == "host"] == [1]
        assert seen == [[0, 0, 0]] * 2 and not state.numpy().any()
