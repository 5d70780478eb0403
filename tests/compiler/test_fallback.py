from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import polytape as pt
from polytape import kernel as k
from polytape._compiler import planner
from polytape.plugin import DeviceSpec, plan
from tests.compiler.support import checked, groups
from tests.support import BACKENDS, UNCHAINED, close, normal, open_engine, saved_spec

NO_FLOAT64 = DeviceSpec.dtypes - {"float64", "complex128"}


@pt.op.host(rule=lambda x: x)
def _running_total(x):
    return np.cumsum(x)


def test_an_op_without_a_kernel_is_a_host_step_with_one_warning(backend, caplog):
    function = pt.jit(lambda x: _running_total(x * 2) + 1)
    with open_engine(backend, strict=False):
        for size in (5, 5, 9):
            close(function(normal(size)), np.cumsum(normal(size) * 2) + 1)
        program = function.program(normal(5))
    assert program.host_steps == ["running_total"] and len(program.kernels) == 2
    assert len(caplog.records) == 1 and "running_total" in caplog.text


def test_a_strict_engine_refuses_by_name(gpu):
    with pytest.raises(pt.CompileError, match="running_total"):
        _running_total(normal(5))
    lacking = open_engine(gpu.device.id, limits={"dtypes": gpu.limits.dtypes - {"uint8"}})
    with lacking, pytest.raises(pt.UnsupportedError, match="no uint8"):
        pt.asarray(np.ones(2, np.uint8)) + 1
    assert (pt.ones(1) + 1).item() == 2


def test_a_kernel_that_the_driver_refuses_falls_back_alone(backend, caplog):
    with open_engine(backend, strict=False) as engine:
        device = engine.context.compiler.device

        class Broken(device.dialect):
            OPS = {**device.dialect.OPS, "exp": "no_such_function({0})"}  # noqa: RUF012

        device.dialect = Broken
        function = pt.jit(lambda a, b: (pt.exp(a), b + 1))
        found = function(normal(5), normal(7))
        close(found[0], np.exp(normal(5)))
        close(found[1], normal(7) + 1)
        assert function.program(normal(5), normal(7)).host_steps == ["exp"]
    assert "no_such_function" in caplog.text


def matmul_between_casts(x, w):
    return pt.tanh(x.astype(pt.float32) @ w).astype(pt.float64) * 2


def test_a_missing_dtype_takes_only_its_own_ops_to_the_host(backend, caplog):
    x, w = normal(16, 8).astype(np.float64), normal(8, 16)
    with open_engine(backend, strict=False, limits={**UNCHAINED, "dtypes": NO_FLOAT64}):
        program = checked(matmul_between_casts, x, w)
    assert program.host_steps == ["astype", "astype_multiply"]
    assert [kernel.ops for kernel in program.kernels] == [("matmul", "tanh")]
    assert "matmul" not in caplog.text


def test_a_function_that_the_dialect_lacks_takes_only_itself_to_the_host():
    tape = pt.jit(lambda x: pt.exp(x @ x + 1) * 2).tape(np.ones((16, 16)))
    found = plan(tape, saved_spec("h100-webgpu"))
    assert [step.name for step in found.host_steps] == ["exp"]
    assert groups(found) == ["matmul", "multiply"]
    with pytest.raises(pt.UnsupportedError, match=r"^exp cannot run .* no exp for float64"):
        plan(tape, saved_spec("h100-webgpu"), strict=True)


def test_a_prologue_stays_on_the_device_if_its_op_offers_no_kernel(backend):
    @pt.op.template(rule=lambda x: x, reference=lambda x: x[::-1], reads=(1,))
    def declines(body, limits):
        return []

    with open_engine(backend, strict=False):
        program = checked(lambda x: declines(pt.exp(x)), normal(5))
    assert program.host_steps == ["declines"] and program.kernels[0].ops == ("exp",)


def refusing(objects_to):
    """Return a wrapper for a device, whose driver then refuses the sources that this picks."""

    def wrap(device):
        compile = device.compile

        def compile_others(sources, cache):
            if any(objects_to(source.text) for source in sources):
                raise pt.CompileError("internal compiler error")
            return compile(sources, cache)

        device.compile = compile_others
        return device

    return wrap


def layer(x, w):
    return pt.tanh(pt.erf(x @ w) + 1)


def test_a_group_that_fails_only_when_fused_is_split_on_the_device(backend, caplog):
    wrap = refusing(lambda text: "erf" in text and "tanh" in text)
    with open_engine(backend, limits=UNCHAINED, wrap=wrap):
        program = checked(layer, normal(16, 8), normal(8, 16))
    assert [kernel.ops for kernel in program.kernels] == [("matmul", "erf"), ("tanh", "add")]
    assert "matmul is split, since it failed when fused: internal compiler error" in caplog.text


def test_an_epilogue_that_the_driver_refuses_leaves_the_matmul_on_the_device(backend):
    x, w = normal(16, 8), normal(8, 16)
    options = {"limits": UNCHAINED, "wrap": refusing(lambda text: "erf" in text)}
    with open_engine(backend, strict=False, **options):
        assert checked(layer, x, w).host_steps == ["erf"]
    with open_engine(backend, **options), pytest.raises(pt.CompileError, match=r"^erf cannot run"):
        pt.jit(layer)(x, w)


def test_all_the_groups_of_a_long_tape_are_split_in_one_round(reference):
    def function(x):
        for _ in range(100):
            x = (x @ x).astype(pt.float64).astype(pt.float32)
        return x

    tape, spec = pt.jit(function).tape(normal(4, 4)), saved_spec("h100-webgpu")
    with mock.patch.object(planner, "order_tasks", wraps=planner.order_tasks) as ordering:
        found = plan(tape, replace(spec, dtypes=NO_FLOAT64))
    assert ordering.call_count == 2
    assert groups(found) == ["matmul"] * 100 and len(found.host_steps) == 100


def test_ops_with_effects_keep_their_order_and_are_never_dropped(engine):
    seen = []

    @pt.op.host(rule=lambda x: x, effects=True)
    def note(x):
        seen.append(x)
        return x

    state = pt.asarray([1.0])

    @pt.jit
    def function():
        note((state @ state) * 10), note(state), note(state)
        state.assign(state + 1)

    function(), function()
    assert [x.item() for x in seen] == [10, 1, 1, 40, 2, 2]


@pt.op.host(rule=lambda a, b: [a, b], effects=True, in_place=True)
def _sort_both(a, b):
    a.reshape(-1).sort()
    b *= -1
    b.reshape(-1).sort()
    return a, b


@pytest.mark.parametrize("size", [0, 7, 20_001])
def test_an_op_that_works_in_place_overwrites_only_its_own_copies(engine, size):
    def function(x):
        twice, view, constant = _sort_both(x, x), _sort_both(x[::-2], x * 2), _sort_both(1.0, x)
        return *twice, view[0], constant[1], x + 1

    x = normal(size)
    given, expected = pt.asarray(x), (np.sort(x), np.sort(-x), np.sort(x[::-2]), np.sort(-x), x + 1)
    for call in (function, jitted := pt.jit(function), jitted):
        for found, right in zip(call(given), expected, strict=True):
            np.testing.assert_array_equal(found.numpy(), right)


def test_an_op_that_works_in_place_is_lent_the_same_memory_unless_that_is_in_use(gpu):
    addresses = []

    @pt.op.host(rule=lambda x, depth: x, effects=True, in_place=True)
    def nested(x, depth):
        addresses.append(x.ctypes.data)
        x += nested(x * 10, depth=depth - 1).numpy() if depth else 1
        return x

    assert [nested(np.int8([n]), depth=0).item() for n in (1, 2)] == [2, 3]
    assert nested(np.int8([3]), depth=1).item() == 34
    assert addresses[0] == addresses[1] == addresses[2] != addresses[3]


def reverser(spill):
    @pt.op.template(rule=lambda x: x, reference=lambda x: x[::-1])
    def reverse(body, limits):
        def emit(memory, workgroup):
            tile = k.local(pt.float32, 16)
            tile.store(k.thread(), memory[body.inputs[0]].load(k.thread()))
            k.barrier()
            memory[body.outputs[0]].store(k.thread() + spill, tile.load(15 - k.thread()))

        return [k.Candidate("one-workgroup", (k.Part(16, 1, emit),))]

    return reverse


def test_an_op_can_bring_its_own_kernel(gpu):
    reverse = reverser(spill=0)
    close(pt.jit(lambda x: reverse(x[::2]) + 1)(normal(32)), normal(32)[::2][::-1] + 1)


def test_a_kernel_that_could_leave_its_tensor_is_never_built(gpu):
    with pytest.raises(pt.CompileError, match="elements 1 to 16 of 16"):
        reverser(spill=1)(normal(16))


def test_a_kernel_may_not_write_its_operand(gpu):
    @pt.op.template(rule=lambda x: x, reference=lambda x: x)
    def spoil(body, limits):
        def emit(memory, workgroup):
            memory[body.inputs[0]].store(k.thread(), k.constant(0, pt.float32))

        return [k.Candidate("careless", (k.Part(16, 1, emit),))]

    with pytest.raises(pt.CompileError, match="careless writes to one of its operands"):
        spoil(normal(16))


@pytest.mark.parametrize("name", BACKENDS)
def test_half_precision_work_accumulates_in_float32(name):
    F = pt.nn.functional
    x = np.tile([10, -10], 500).astype(np.float16)
    with open_engine(name):
        found = [pt.mean(abs(x) * 10), pt.var(x), F.layer_norm(x, 1000)[0]]
        found.append(F.cross_entropy(np.zeros((30000, 10), np.float16), np.zeros(30000, int)))
        assert {y.dtype for y in found} == {pt.float16}
        close([y.item() for y in found], [100, 100, 1, np.log(10)], 1e-3)


def test_a_host_op_cannot_write_its_operand(reference):
    @pt.op.host(rule=lambda x: x)
    def sort(x):
        x.sort()
        return x

    with pytest.raises(ValueError, match="read-only"):
        sort(pt.asarray([2.0, 1.0]))


def test_a_tensor_function_in_an_expression_is_named(gpu):
    @pt.op.elementwise(reference=np.exp)
    def mistaken(x):
        return pt.exp(x)

    with pytest.raises(pt.CompileError, match=r"mistaken can use only polytape\.kernel"):
        mistaken(normal(3))
