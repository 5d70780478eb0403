"""Exceeding a limit raises a clear error, without first using much memory."""

import dataclasses
import functools
import struct
import tracemalloc

import numpy as np
import pytest

import polytape as pt
from polytape._tensor.recorder import Recorder
from tests.fuzz.tape import sealed

X = np.ones(2, np.float32)


def nested(depth, leaf):
    return functools.reduce(lambda inner, _: [inner], range(depth), leaf)


def endless():
    (items := []).append(items)
    return items


def refused(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(pt.TapeError, match=message):
            pt.Tape.from_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def with_tables(tables, size=None):
    header = struct.pack("<8sIQQ", b"POLYTAPE", 1, size or len(tables), 0)
    return sealed(header + tables + bytes(4))


def counts(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_tables(b"", 2**28 + 1), "tables have at most 268435456 bytes"),
        (with_tables(b"", 2**28), "run past its end"),
        (with_tables(counts(2**22 + 1)), "at most 4194304 items"),
        (with_tables(counts(0, 0, 2**22)), "runs past the end"),
        (with_tables(counts(*[0] * 6) + b"N" + counts(0, 0, 2**20 + 1)), "at most 1048576 comm"),
        (with_tables(counts(*[0] * 6) + (b"t" + counts(1)) * 5000), "too deeply nested"),
        (with_tables(counts(0, 1, 4) + b"bool" + counts(33) + bytes(8 * 33)), "33 axes"),
    ],
    ids=["tables", "short", "list", "short list", "commands", "depth", "axes"],
)
def test_a_file_with_oversized_counts_is_rejected(data, message):
    refused(data, message)


def test_state_tensors_cannot_overlap_in_the_file(reference):
    first, second = pt.zeros(16), pt.ones(16)
    second.name = "second"
    data = pt.jit(lambda: first + second).tape().to_bytes()
    offset = b"second\0" + struct.pack("<Q", 64)
    assert offset in data
    refused(sealed(data.replace(offset, b"second\0" + bytes(8))), "overlaps or precedes")


def test_bools_are_0_or_1(reference):
    flags = pt.asarray([True] * 8)
    refused(sealed(pt.jit(lambda: ~flags).tape().to_bytes().replace(b"\1" * 8, b"\2" * 8)), "bools")


def test_a_result_cannot_lose_an_output_under_a_repeated_key(reference):
    tape = pt.jit(lambda x: {"one": x, "two": -x}).tape(X)
    refused(sealed(tape.to_bytes().replace(b"two", b"one")), "leaves outputs out")


def test_a_huge_tensor_takes_no_memory_until_the_tape_is_run(reference):
    tape = pt.jit(lambda x: pt.broadcast_to(x, (2**56, 2)) + 1).tape(X)
    program = reference.compile(tape.to_bytes())
    assert reference.memory().peak_bytes < 1024
    with pytest.raises(pt.OutOfMemoryError):
        program(X)


def test_a_name_that_is_not_valid_unicode_is_rejected(reference):
    tape = pt.jit(pt.negative).tape(X)
    with pytest.raises(pt.TapeError, match="not valid Unicode"):
        dataclasses.replace(tape, arguments=("\udc80",)).to_bytes()


def test_a_loop_that_never_ends_is_refused_while_it_is_recorded(reference, monkeypatch):
    def forever(x):
        while True:
            x = x + 1

    monkeypatch.setattr(Recorder, "max_commands", 100)
    with pytest.raises(pt.RecordingError, match="at most 1048576 commands"):
        pt.jit(forever)(X)


def test_recording_too_many_values_is_rejected(reference, monkeypatch):
    monkeypatch.setattr(Recorder, "max_values", 100)
    assert len(pt.jit(pt.unstack)(np.ones(40))) == 40
    with pytest.raises(pt.RecordingError, match="and 4194304 values"):
        pt.jit(lambda x: [pt.unstack(x) for _ in range(3)])(np.ones(40))


def test_containers_can_be_nested_32_deep(reference, tmp_path):
    for tape in (
        pt.jit(lambda x: x).tape(nested(32, X)),
        pt.jit(lambda x: x).tape(x=nested(32, X)),
    ):
        assert np.asarray(reference.run(tape.to_bytes(), X)).shape == (*[1] * 32, 2)
    assert pt.asarray(nested(32, 1.0)).ndim == 32
    pt.save_checkpoint(tmp_path / "a", part=nested(32, 1))
    assert pt.load_checkpoint(tmp_path / "a") == {"part": nested(32, 1)}


@pytest.mark.parametrize(
    "given", [nested(33, 1.0), nested(5000, 1.0), endless()], ids=["33", "5000", "cycle"]
)
def test_containers_nested_deeper_are_rejected(reference, tmp_path, given):
    program = pt.jit(pt.negative).program(X)
    for use in (
        pt.asarray,
        pt.zeros(1).assign,
        program,
        pt.jit(lambda x: None),
        lambda x: pt.jit(lambda: x)(),
        lambda x: pt.save_checkpoint(tmp_path / "a", part=x),
        lambda x: reference.load("name", x),
    ):
        with pytest.raises(pt.PolytapeError):
            use(given)


def test_an_empty_tensor_takes_no_work_however_long_its_other_axes(engine):
    empty = np.empty((0, 2**30), np.float32)
    for function in (pt.sort, pt.nn.functional.softmax, pt.fft.fft):
        arguments = (-1,) if function is pt.nn.functional.softmax else ()
        assert pt.jit(function)(empty, *arguments).shape == empty.shape
