"""Tensors, scalars and bytes are accepted in any memory layout and container."""

import numpy as np
import pytest

import polytape as pt
import polytape_commands as pc
from polytape_commands import CommandBuffer, Slot
from tests.pipeline.support import MEMORY_LAYOUTS

A = np.float32([[1, 2, 3], [4, 5, 6]])


def test_tensors_in_any_form(engine):
    buffer = CommandBuffer().transpose("a", "t").broadcast_add("t", "one", "t")
    for name, form in MEMORY_LAYOUTS.items():
        for key, array in {"a": A, "t": 0 * A.T, "one": np.array(1, np.float32)}.items():
            engine.load(key, form(array))
        pc.run(engine, buffer)
        assert engine.retrieve("t").tolist() == (A.T + 1).tolist(), name
        for key in ("a", "t", "one"):
            engine.free(key)


@pytest.mark.parametrize("form", MEMORY_LAYOUTS.values(), ids=MEMORY_LAYOUTS)
def test_host_functions_take_any_form(reference, form):
    pc.add_into(dest := np.ones(6, ">f4"), form(A))
    assert dest.tolist() == [2, 3, 4, 5, 6, 7]
    counts = pc.markov_count(form(np.int32([0, 1, 0, 1, 1])), 1, 2)
    chances = pc.markov_normalize(form(counts.numpy()))
    found = pc.markov_predict(form(np.int32([[1], [0]])), form(chances.numpy()))
    assert found.tolist() == [[0.5, 0.5], [0, 1]]


def test_ragged_lists_are_rejected(reference):
    for attempt in (
        lambda x: pc.markov_count(x, 1, 2),
        lambda x: pc.markov_predict(x, np.eye(2)),
        lambda x: pc.markov_predict([0], x),
        pc.markov_normalize,
    ):
        with pytest.raises(pt.PolytapeError):
            attempt([[0], [0, 1]])


def test_a_scalar_can_be_an_array_with_no_axes():
    buffer = CommandBuffer().put_float(Slot("a", np.array(1, ">f8"))).put_bool(np.array(True))
    buffer.put_int(np.array(7, ">i2")).patch(a=np.array(2.5))
    assert bytes(buffer) == bytes(CommandBuffer().put_float(2.5).put_bool(True).put_int(7))
    with pytest.raises(pt.DTypeError, match="type float"):
        buffer.patch(a=np.ones(2))


def test_bytes_in_any_form():
    data = bytes(CommandBuffer().fill("a", 2))
    strided = np.frombuffer(data, np.uint8).repeat(2)[::2]
    for form in (bytearray(data), memoryview(data), strided, memoryview(strided)):
        assert pc.decode(form) == pc.decode(data)
    assert bytes(CommandBuffer(np.array(5, np.uint8))) == b"\5"
