"""Caching, errors and tapes."""

import numpy as np
import pytest

import polytape as pt
import polytape_commands as pc
from polytape._runtime.executor import DeviceExecutor
from polytape_commands import CommandBuffer, Slot
from tests.commands.cases import CASES
from tests.commands.oracle import CODES, pack
from tests.support import close, normal, open_engine, python


def load(engine, **arrays):
    for name, array in arrays.items():
        engine.load(name, np.asarray(array, np.float32))


@pytest.fixture
def compiled(monkeypatch):
    """A list that gains an item for each graph that an engine compiles."""
    graphs, original = [], DeviceExecutor.compile
    monkeypatch.setattr(
        DeviceExecutor, "compile", lambda *a, **k: graphs.append(a) or original(*a, **k)
    )
    return graphs


def step(rate, number, seed, index):
    buffer = CommandBuffer().load_sample("data", "g", index)
    buffer.dropout_forward("g", "g", "mask", 0.5, seed)
    return buffer.adam_update("w", "g", "m", "v", rate, 0.9, 0.999, 1e-8, number, 0.0)


def test_patched_scalars_compile_nothing_and_match_new_buffers(gpu, compiled):
    start = {"data": normal(70000, 8), **dict.fromkeys(["g", "mask", "w", "m", "v"], np.zeros(8))}
    settings = [(0.1, 1, 0, 0), (0.0, 2, -7, 69999), (1.0, 2**24 + 1, 2**31 - 1, 65536)]
    buffer = step(*(Slot(name, 1) for name in "abcd"))
    load(gpu, **start)
    for values in settings:
        buffer.patch(**dict(zip("abcd", values, strict=True)))
        pc.run(gpu, buffer)
    pc.run(gpu, bytes(step(*settings[0])))
    assert len(compiled) == 1
    with pt.Engine("reference") as fresh:
        load(fresh, **start)
        for values in (*settings, settings[0]):
            pc.run(fresh, step(*values))
            fresh.clear_caches()
            kept = pt.random.uniform(8, seed=values[2]).numpy() >= 0.5
            assert (fresh.retrieve("g") == start["data"][values[3]] * kept * 2).all()
        close(gpu.retrieve("w"), fresh.retrieve("w"))


def test_adam_keeps_stepping_where_the_squares_overflow(gpu):
    load(gpu, g=[1, 3e19, -1e30], **dict.fromkeys("wmv", np.zeros(3)))
    for number in (1, 2, 3):
        buffer = CommandBuffer().adam_update("w", "g", "m", "v", 0.1, 0.9, 0.999, 1e-8, number, 0.0)
        pc.run(gpu, buffer)
    close(gpu.retrieve("w"), [-0.3, -0.3, 0.3])
    load(gpu, g=[2e20], **dict.fromkeys("wmv", np.zeros(1)))
    pc.run(gpu, buffer)
    np.testing.assert_allclose(gpu.retrieve("v"), [4e37], 1e-4)


def test_matmul_does_not_read_c_once_beta_is_patched_to_zero(reference):
    buffer = CommandBuffer().matmul("a", "a", "c", False, False, 1, Slot("beta", 2), False)
    for beta, before, after in [(2, 1, 11), (0, np.nan, 9), (1, 1, 10)]:
        load(reference, a=[[3]], c=[[before]])
        buffer.patch(beta=beta)
        pc.run(reference, buffer)
        assert reference.retrieve("c").item() == after


def test_commands_are_fused_and_lowered_to_a_tape_for_any_engine(gpu):
    load(gpu, a=[1, 2], b=[3, 4], c=[0, 0])
    first, second = CommandBuffer().add("a", "b", "c"), CommandBuffer().scale_matrix("c", "a", 0.5)
    tape = pc.lower(gpu, first, second)
    assert len(gpu.compile(tape).kernels) == 1 and gpu.retrieve("a").tolist() == [1, 2]
    with pt.Engine("reference") as other:
        other.run(tape.to_bytes())
        assert other.retrieve("a").tolist() == [2, 3]


def test_the_cache_holds_no_tensor_and_follows_their_names_and_shapes(gpu, compiled):
    buffer = CommandBuffer().add_scalar("x", "x", 1)
    for size in (1 << 16, 3, 1 << 16):
        load(gpu, x=np.zeros(size))
        pc.run(gpu, buffer)
        assert (gpu.retrieve("x") == 1).all()
        gpu.free("x")
        assert gpu.memory().live_bytes < 1 << 16
    assert len(compiled) == 2
    with pytest.raises(pc.CommandError, match="no tensor is called 'x'"):
        pc.run(gpu, buffer)


def test_shared_tensors_stop_moving_on_a_device_with_few_bindings(backend):
    with open_engine(backend, limits={"bindings": 8, "cpu": False}) as engine:
        load(engine, **{f"t{i}": [1.0] * 4 for i in range(18)})
        buffers = CommandBuffer(), CommandBuffer()
        for i in range(12):
            buffers[0].add_scalar(f"t{i}", f"t{i}", 1)
            buffers[1].scale_matrix(f"t{i + 6}", f"t{i + 6}", 2)
        blocks = []
        for _ in range(4):
            pc.run(engine, buffers[0]), pc.run(engine, buffers[1])
            blocks.append(engine.tensor("t8").impl.block)
        assert blocks[1] is blocks[3] and blocks[3].end > blocks[3].offset + 256
        assert [engine.retrieve(f"t{i}")[0] for i in (0, 8, 17)] == [5, 46, 16]


def test_run_ignores_autocast_and_is_rejected_inside_jit(reference):
    load(reference, a=[[1.001]])
    buffer = CommandBuffer().matmul("a", "a", "a", False, False, 1, 0, True)
    for _ in range(2):
        with pytest.raises(pt.RecordingError, match="outside"):
            pt.jit(lambda: pc.run(reference, buffer))()
        with pt.autocast():
            pc.run(reference, buffer)
    close(reference.retrieve("a"), [[1.001**4]])


@pytest.mark.parametrize(
    ("wrong", "command", "message"),
    [
        (b"\x64\0", None, "the opcode is truncated"),
        (b"\x65\0\0\0", None, "the opcode 101 is unknown"),
        (b"\x64\0\0\0\1\0a\2\0b", "ADD", r"ADD\(a='a'\): the operand b is truncated"),
        (b"\x0a\0\0\0\1\0\xff", "ZERO_GRAD", "t is not UTF-8"),
        (b"\xc0\2\0\0\xff\xff\xff\xff", "STACK_ROWS", "count of -1"),
        (b"\xc0\2\0\0\xff\xff\xff\x7f", "STACK_ROWS", "0 to 65,536 names"),
        (b"\xc0\2\0\0\0\0\1\0", "STACK_ROWS", "truncated"),
        (b"\xc8\0\0\0" + b"\1\0a" * 3 + b"\2", "MATMUL", "trans_a is a bool"),
        (CommandBuffer().add("a", "nowhere", "a"), "ADD", "no tensor is called 'nowhere'"),
        (CommandBuffer().add("a", "b", "a"), "ADD", r"b must have the shape \(2, 3\).*\(3, 2\)"),
        (CommandBuffer().relu("whole", "a"), "RELU", "'whole' must be loaded as float32"),
        (CommandBuffer().matmul("a", "a", "a", False, False, 1, 0, False), "MATMUL", "inner sizes"),
        (CommandBuffer().transpose("a", "a"), "TRANSPOSE", r"y must have the shape \(3, 2\)"),
        (CommandBuffer().copy("a", "row"), "COPY", "dest must have 6 elements"),
        (CommandBuffer().load_sample("a", "row", 2), "LOAD_SAMPLE", "index=2.*from 0 to 1"),
        (CommandBuffer().slice_row_backward("row", "a", -1), "SLICE_ROW_BACKWARD", "from 0 to 1"),
        (CommandBuffer().slice_column("a", "a", 1, 4), "SLICE_COLUMN", "no columns"),
        (CommandBuffer().concatenate("a", "a", "a", 2), "CONCATENATE", "0 or 1"),
        (CommandBuffer().dropout_forward("a", "a", "a", 1.5, 0), "DROPOUT_FORWARD", "from 0 to 1"),
        (CommandBuffer().adam_update(*"aaaa", 1, 0, 0, 1, 0, 0), "ADAM_UPDATE", "at least 1"),
        (CommandBuffer().adam_update(*"aaaa", 1, 0, 1, 1, 1, 0), "ADAM_UPDATE", "beta2 must be"),
        (
            CommandBuffer().markov_count("row", "a", 2**30, 3),
            "MARKOV_COUNT",
            "does not give a table",
        ),
    ],
)
def test_an_error_has_its_offset_and_command_and_changes_nothing(
    reference, wrong, command, message
):
    load(reference, a=np.ones((2, 3)), b=np.ones((3, 2)), row=np.ones(3))
    reference.load("whole", np.ones((2, 3), np.int32))
    fine = bytes(CommandBuffer().fill("a", 7))
    for buffers, place in [([fine + bytes(wrong)], "byte 11"), ([fine, wrong], "buffer 1, byte 0")]:
        with pytest.raises(pc.CommandError, match=f"^{place}: .*{message}") as caught:
            pc.run(reference, *buffers)
        assert (caught.value.command, caught.value.buffer) == (command, len(buffers) - 1)
        assert place.endswith(f" {caught.value.offset}") and (reference.retrieve("a") == 1).all()


def test_a_patched_index_is_checked_at_each_run(reference):
    load(reference, data=np.eye(2), row=[0, 0])
    buffer = CommandBuffer().load_sample("data", "row", Slot("index", 1))
    pc.run(reference, buffer)
    buffer.patch(index=5)
    for _ in range(2):
        with pytest.raises(pc.CommandError, match="index=5"):
            pc.run(reference, buffer)
    assert reference.retrieve("row").tolist() == [0, 1]
    load(reference, row=[0, 0, 0])
    with pytest.raises(pc.CommandError, match=r"index=5.*2 elements"):
        pc.run(reference, buffer)


def test_truncation_and_bad_shapes_or_integers_raise_only_command_errors(reference):
    """Take one case of each opcode, truncate it, and corrupt each tensor and each int32."""
    refused = set()

    def attempt(data):
        try:
            pc.run(reference, data)
        except pc.CommandError as error:
            refused.add(error.command.lower())

    first = {c.opcode: (case, c) for case in CASES[::-1] for c in case.commands}
    for case, command in first.values():
        load(reference, **case.tensors)
        with pytest.raises(pc.CommandError, match=r"^byte 0: .*truncated"):
            pc.run(reference, pack(command)[:-1])
        for name, value in case.tensors.items():
            for shape in ((), (0,), (7, 11), (2, 0, 3), (1, 2, 3, 5)):
                load(reference, **{name: np.ones(shape)})
                attempt(pack(command))
            load(reference, **{name: value})
        for name in (name for name, value in command.operands.items() if type(value) is int):
            for value in (-1, 0, 2**31 - 1):
                attempt(pack(command._replace(operands={**command.operands, name: value})))
    assert CODES.keys() - refused == {"fill", "zero_grad", "clip_grad_value"}


def test_extra_axes_of_size_one_change_no_result(reference):
    """The opcodes that index rows along the first axis are exempt."""
    for case in CASES:
        if any(word in c.opcode for c in case.commands for word in ("sample", "slice_row")):
            continue
        results, planes = [], {n: x for n, x in case.tensors.items() if np.ndim(x) > 1}
        for spare in ({}, {name: [x] for name, x in planes.items() if 1 not in np.shape(x)}):
            load(reference, **case.tensors | spare)
            pc.run(reference, b"".join(map(pack, case.commands)))
            results.append([reference.retrieve(name).ravel() for name in case.tensors])
        np.testing.assert_equal(*results, err_msg=case.label)
    load(reference, x=np.ones((1, 3, 1)))
    with pytest.raises(pc.CommandError, match="1 or 2 axes"):
        pc.run(reference, CommandBuffer().softmax_forward("x", "x"))


def test_a_target_out_of_range_sends_no_gradient_back(gpu):
    load(gpu, g=np.ones(4), x=np.zeros((4, 2)), t=[-1, 2, np.nan, -0.5], dx=np.ones((4, 2)))
    pc.run(gpu, CommandBuffer().cross_entropy_backward("g", "x", "t", "dx"))
    assert gpu.retrieve("dx").tolist() == [[1, 1]] * 3 + [[0.5, 1.5]]


def test_a_tensor_can_have_any_name(reference):
    load(reference, scalars=[1], x=[2], y=[0])
    for _ in range(2):
        pc.run(reference, CommandBuffer().add_scalar("scalars", "scalars", 3).relu("scalars", "x"))
    assert [reference.retrieve(name).item() for name in ("scalars", "x", "y")] == [7, 7, 0]


def test_python_exits_with_commands_queued(backend):
    code = f"""
import numpy as np, polytape as pt, polytape_commands as pc
engine = pt.Engine("{backend}", tune="off")
engine.load("a", np.zeros(1 << 18, np.float32))
for _ in range(50):
    pc.run(engine, pc.CommandBuffer().tanh("a", "a"))
"""
    open_engine(backend).close()
    done = python("-c", code)
    assert done.returncode == 0 and "Traceback" not in done.stderr
