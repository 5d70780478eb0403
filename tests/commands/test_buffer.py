"""Writing, patching and listing commands."""

import json
import math

import numpy as np
import pytest

import polytape as pt
import polytape_commands as pc
from polytape_commands import CommandBuffer, Slot
from tests.support import python


def test_an_add_and_a_multiply_are_62_bytes():
    buffer = CommandBuffer().add("t_gpu_0", "t_gpu_1", "t_gpu_3")
    buffer.multiply(a="t_gpu_2", b="t_gpu_3", c="t_gpu_4")
    assert len(buffer) == 62 and bytes(buffer).startswith(b"d\0\0\0\x07\0t_gpu_0\x07\0")
    assert pc.decode(buffer).splitlines() == [
        " 0  ADD(a='t_gpu_0', b='t_gpu_1', c='t_gpu_3')",
        "31  MULTIPLY(a='t_gpu_2', b='t_gpu_3', c='t_gpu_4')",
    ]


def test_the_listing_shows_every_kind_of_operand():
    buffer = CommandBuffer().rms_norm_forward("é", None, "y", "r", 1e-5, np.True_)
    assert pc.decode(bytes(buffer.stack_rows(["a", "b"], "c", -1))).splitlines() == [
        " 0  RMS_NORM_FORWARD(x='é', w=None, y='y', rstd='r', eps=1e-05, plus_one=True)",
        "21  STACK_ROWS(inputs=['a', 'b'], out='c', axis=-1)",
    ]


def test_patch_overwrites_every_slot_of_a_name_in_concatenated_buffers():
    def written(rate, row):
        first = CommandBuffer().sgd_update("w", "g", rate).put_int(pc.OP_SLICE_ROW)
        first.put_string("x").put_string("y").put_int(row)
        return first + CommandBuffer().fill("y", rate)

    buffer = CommandBuffer(written(Slot("lr", 0.5), Slot("row", 0)))
    assert bytes(buffer) == bytes(written(0.5, 0))
    buffer.patch(lr=np.float32(2), row=np.int64(70000))
    assert bytes(buffer) == bytes(written(2, 70000))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda b: b.add("a", "b"), r"ADD\(a, b, c\): missing .* 'c'"),
        (lambda b: b.add("a", "b", 3), "ADD: c must be a tensor's name"),
        (lambda b: b.add("a", "", "c"), "ADD: b cannot be absent"),
        (lambda b: b.add("a", None, "c"), "ADD: b must be a tensor's name"),
        (lambda b: b.slice_row("x", "y", 1.0), "row must be of type int"),
        (lambda b: b.slice_row("x", "y", 2**31), "32 bits"),
        (lambda b: b.fill("x", 1e39), "32 bits"),
        (lambda b: b.fill("x", True), "type float"),
        (lambda b: b.stack_rows("ab", "c", 0), "list of names"),
        (lambda b: b.clamp_elementwise("x", "y", Slot("lr", 1), "2"), "hi must be"),
        (lambda b: b.put_bool(1), "type bool"),
        (lambda b: b.put_string("é" * 40000), "65,535 bytes"),
        (lambda b: b.patch(lr=2, step=1), "no slot is called 'step'; the buffer has: lr"),
        (lambda b: b.patch(lr=None), "lr must be"),
        (lambda b: b.extend("text"), "CommandBuffer or bytes"),
    ],
)
def test_an_invalid_operand_raises_and_writes_nothing(write, message):
    buffer = CommandBuffer().fill("x", Slot("lr", 1))
    with pytest.raises(pt.PolytapeError, match=message):
        write(buffer)
    buffer.patch(lr=1)
    assert bytes(buffer) == bytes(CommandBuffer().fill("x", 1))


def test_inspect_lists_a_file_of_commands(tmp_path):
    data = bytes(CommandBuffer().zero_grad("g").fill("x", math.inf))
    (path := tmp_path / "step.bin").write_bytes(data)
    assert python("-m", "polytape", "inspect", path).stdout == pc.decode(data) + "\n"
    last = json.loads(python("-m", "polytape", "inspect", path, "--json").stdout)["commands"][1]
    assert last == {
        "offset": 7,
        "opcode": 8,
        "name": "FILL",
        "operands": {"out": "x", "value": "inf"},
    }
    path.write_bytes(data[:-1])
    done = python("-m", "polytape", "inspect", path)
    assert done.returncode == 1 and done.stderr.startswith("CommandError: byte 7: FILL(out='x')")


def test_add_into_adds_in_place_on_the_host():
    dest = np.ones((3, 2), np.float32)
    pc.add_into(dest.T, np.arange(6.0))
    assert dest.tolist() == [[1, 4], [2, 5], [3, 6]]
    for given, message in [
        ((dest, [1]), "size"),
        (([1], [1]), "NumPy"),
        ((dest, dest * 1j), "complex"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            pc.add_into(*given)
