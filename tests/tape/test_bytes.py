import dataclasses
import pickle
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import polytape as pt
from polytape._tape import tape as tape_module
from tests.support import batch, close, normal, trainer
from tests.tape.every_op import data_for, digest

STORED = Path(__file__).parent / "data" / "version1.tape"
STORED_LOSSES = [0.885697, 0.798981, 0.72252]  # The next losses of the process that saved it.


@pytest.fixture
def tape(reference):
    *_, step = trainer(4, 5, 3)
    return pt.jit(step).tape(*batch(6, 4, 3))


def sealed(data):
    return bytes(data[:-4]) + struct.pack("<I", zlib.crc32(data[:-4]))


def test_bytes_round_trip_exactly(tape):
    again = pt.Tape.from_bytes(tape.to_bytes())
    assert again.to_bytes() == tape.to_bytes()
    assert str(again) == str(tape)


def test_a_tape_is_pickled_as_its_bytes(tape):
    pickled = pickle.dumps(tape)
    assert tape.to_bytes() in pickled and pickle.loads(pickled).to_bytes() == tape.to_bytes()


def test_the_listing_names_arguments_state_and_ops(tape):
    for part in (
        "float32[6, 4] = argument 'x'",
        "state '0.weight'",
        "linear(",
        "state '0.bias' <- %",
    ):
        assert part in str(tape)


def test_the_stored_version_1_tape_reproduces_its_losses(engine):
    step = engine.compile(pt.load(STORED))
    close([step(*batch(6, 4, 3)).item() for _ in range(3)], STORED_LOSSES)


def test_the_stored_version_2_tape_reproduces_its_results_at_another_size(engine):
    """It has bounds, a guard, a size from data, a float of sizes, and each kind of control flow."""
    tape = pt.load(STORED.with_name("version2.tape"))
    program, x = engine.compile(tape), np.arange(-3, 13, dtype=np.float32).reshape(2, 4, 2) / 8
    assert tape.dimensions == ("steps", "batch", "count")
    for calls, (given, y) in enumerate(((x, [0.4107, -0.18746]), (-x, [0.33726, 0.79677])), 1):
        found = program(given)
        close(found["y"], [*y, y[1]], 1e-4)
        assert found["positive"].tolist() == given[given > 0].tolist()
        assert (found["doubled"].item(), found["calls"].item()) == (184, calls)
    for steps, batch_size, name in ((65, 2, "steps"), (50, 2, "steps"), (2, 3, "batch")):
        with pytest.raises(pt.ShapeError, match=f"the dimension '{name}'"):
            program(normal(steps, batch_size, 2))


def test_a_version_1_tape_is_saved_in_the_current_version_with_the_same_contents():
    tape = pt.load(STORED)
    data = tape.to_bytes()
    assert data[:16] != STORED.read_bytes()[:16] and str(pt.Tape.from_bytes(data)) == str(tape)


@pytest.mark.parametrize("version", [1, 2])
def test_every_op_on_a_stored_tape_reproduces_its_result(reference, version):
    tape = pt.load(STORED.with_name(f"version{version}-ops.tape"))
    inputs = (data_for(tape.graph.values[value]) for value in tape.graph.inputs)
    for name, result, expected, size in reference.run(tape, *inputs):
        assert abs(digest(result)[0] - expected) <= 1e-5 * size, name


def test_results_keep_their_structure(reference):
    tape = pt.jit(lambda x: {"a": (x + 1, None), "b": [x * 2, "label", 3]}).tape(normal(2))
    found = reference.run(tape.to_bytes(), normal(2))
    assert found["a"][1] is None and found["b"][1:] == ["label", 3]
    close(found["b"][0], normal(2) * 2)


def test_a_large_file_is_mapped_and_survives_being_replaced(tape, tmp_path, monkeypatch):
    monkeypatch.setattr(tape_module, "_MMAP_MIN_BYTES", 0)
    tape.save(tmp_path / "a.tape")
    loaded = pt.load(tmp_path / "a.tape")
    pt.jit(lambda: None).tape().save(tmp_path / "a.tape")
    assert loaded.to_bytes() == tape.to_bytes()
    assert all(state.data.ctypes.data % 64 == 0 for state in loaded.state)


def test_a_failed_save_keeps_the_old_file(tape, tmp_path, monkeypatch):
    (tmp_path / "a.tape").write_bytes(b"old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space.*a\.tape"):
        tape.save(tmp_path / "a.tape")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a.tape", b"old")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a tape"),
        (lambda data: b"PK\x03\x04" + data, "not a tape"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data + b"\n", "after its end"),
        (lambda data: data[:-20] + b"\xaa" + data[-19:], "checksum"),
        (lambda data: data[:8] + b"\x07" + data[9:], "format version 7"),
        (lambda data: sealed(data.replace(b"relu", b"gone")), "'gone'.*plugin 'ops'"),
    ],
)
def test_a_damaged_tape_raises_a_clear_error(tape, damage, message):
    with pytest.raises(pt.TapeError, match=message):
        pt.Tape.from_bytes(damage(tape.to_bytes()))


def test_corrupt_tables_with_a_valid_checksum_raise_only_tape_errors(tape):
    data, rng, refused = tape.to_bytes(), random.Random(0), 0
    (tables,) = struct.unpack_from("<Q", data, 12)
    for _ in range(300):
        changed = bytearray(data)
        changed[rng.randrange(12, 28 + tables)] = rng.choice([0, 1, 2, 127, 255])
        try:
            pt.Tape.from_bytes(sealed(changed))
        except pt.TapeError:
            refused += 1
    assert refused > 150


def test_the_verifier_checks_each_command_before_anything_is_allocated(tape, reference):
    graph = tape.graph
    values = list(graph.values)
    values[graph.commands[0].result] = pt.op.Spec((2**40,), pt.float32)
    before = reference.memory().allocations
    for broken, message in [
        (dataclasses.replace(graph, values=tuple(values)), r"command 0 \(linear\)"),
        (dataclasses.replace(graph, commands=graph.commands[::-1]), "before it is defined"),
        (dataclasses.replace(graph, commands=graph.commands[:1] * 2), "defined twice"),
    ]:
        with pytest.raises(pt.TapeError, match=message):
            reference.compile(dataclasses.replace(tape, graph=broken))
        assert reference.try_compile(dataclasses.replace(tape, graph=broken)) is None
    assert reference.memory().allocations == before


def test_no_name_on_a_tape_reaches_a_kernel(gpu):
    weight = gpu.load("*/ marker", np.ones(4, np.float32))
    tape = pt.jit(lambda marker: marker * weight).tape(normal(4))
    assert "marker" not in gpu.compile(tape.to_bytes()).kernels[0].source
