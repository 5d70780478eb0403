"""Every opcode's number, bytes, values and gradient, against an independent NumPy oracle."""

import contextlib

import numpy as np
import pytest

import polytape_commands as pc
from tests.commands.cases import CASES, FAMILIES, PAIRS
from tests.commands.oracle import CODES, FIELDS, Command, evaluate, pack
from tests.commands.oracle_layers import threefry

TOLERANCE = 2e-5
STEP = 1e-5

each_pair = pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.forward.label)


@contextlib.contextmanager
def loaded(engine, tensors):
    with contextlib.ExitStack() as stack:
        for name, value in tensors.items():
            engine.load(name, np.array(value, np.float32))
            stack.callback(engine.free, name)
        yield


def run(engine, commands):
    pc.run(engine, b"".join(map(pack, commands)))


def mismatches(engine, case):
    """A message for each tensor that differs from the oracle's; inputs must match exactly."""
    written = {name for command in case.commands for name in command.names(("=", "+"))}
    for name, expected in evaluate(case.commands, case.tensors).items():
        found = np.asarray(engine.retrieve(name))
        tolerance = TOLERANCE if name in written else 0
        if found.shape != expected.shape:
            yield f"{name}: shape {found.shape}, expected {expected.shape}"
        elif not np.allclose(found, expected, tolerance, tolerance, equal_nan=True):
            yield f"{name}: found\n{found}\nexpected\n{expected}"


def incoming(pair):
    return f"{pair.forward.label}/g"


def differences(pair, name):
    """Central differences of sum(g * y) in the flat elements of `name`, past the kinks."""
    (command,), tensors = pair.forward.commands, pair.forward.tensors
    g, x = pair.backward.tensors[incoming(pair)], np.asarray(tensors[name], np.float64)

    def output(shift):
        return evaluate([command], {**tensors, name: x + shift})[command.operands["y"]]

    shifts = STEP * np.eye(x.size).reshape(-1, *x.shape)[pair.kinks :]
    return np.array([np.sum(g * (output(h) - output(-h))) / (2 * STEP) for h in shifts])


def check_gradients(pair, results, runs, tolerance):
    overwrites = pair.backward.commands[0].opcode == "stack_rows_backward"
    assert pair.gradients
    for name, gradient in pair.gradients.items():
        slope = differences(pair, name)
        assert slope.any(), name
        before = pair.backward.tensors[gradient].ravel()[pair.kinks :]
        expected = slope if overwrites else before + runs * slope
        found = np.ravel(results(gradient))[pair.kinks :]
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=gradient)


def test_there_are_101_opcodes_with_their_numbers():
    assert len(set(CODES.values())) == len(CODES) == 101
    found = {name: getattr(pc, name) for name in dir(pc) if name.startswith("OP_")}
    assert found == {f"OP_{opcode.upper()}": code for opcode, code in CODES.items()}


@pytest.mark.parametrize("opcode", CODES)
def test_a_method_writes_its_operands_in_wire_order(opcode):
    distinct = {
        field.name: {
            "": f"tensör {i}",
            "[]": ["first", "zwölf", "last"],
            ":i": (-1) ** i * (70000 + i),
            ":f": i + 0.1,
            ":b": i % 2 == 0,
        }[field.kind]
        for i, field in enumerate(FIELDS[opcode])
    }
    used = [command for case in CASES for command in case.commands if command.opcode == opcode]
    commands = [Command(opcode, distinct), *used]
    buffer = pc.CommandBuffer()
    for command in commands:
        getattr(buffer, opcode)(*command.operands.values())
    assert bytes(buffer) == b"".join(map(pack, commands))


def test_a_command_can_be_written_piece_by_piece():
    buffer = pc.CommandBuffer()
    buffer.put_int(-2)
    buffer.put_float(1.5)
    buffer.put_bool(True)
    buffer.put_bool(False)
    buffer.put_string("é")
    buffer.put_string("")
    assert bytes(buffer) == bytes.fromhex("feffffff 0000c03f 01 00 0200c3a9 0000")


@pytest.mark.parametrize("family", FAMILIES)
def test_opcodes_write_the_oracles_values_and_nothing_else(engine, family):
    cases = FAMILIES[family]
    with loaded(engine, {name: x for case in cases for name, x in case.tensors.items()}):
        run(engine, [command for case in cases for command in case.commands])
        failures = [message for case in cases for message in mismatches(engine, case)]
    assert not failures, "\n\n".join(failures)


@each_pair
def test_the_oracles_backward_is_the_gradient_of_its_forward(pair):
    tensors = {**pair.backward.tensors, **pair.forward.tensors}
    results = evaluate(pair.forward.commands + pair.backward.commands, tensors)
    check_gradients(pair, results.get, 1, 1e-7)


@each_pair
def test_a_backward_gives_the_gradient_from_what_its_forward_saved(reference, pair):
    with loaded(reference, {**pair.backward.tensors, **pair.forward.tensors}):
        run(reference, pair.forward.commands)
        for runs in (1, 2):
            run(reference, pair.backward.commands)
            check_gradients(pair, reference.retrieve, runs, TOLERANCE)


def test_every_opcode_has_a_case():
    assert {command.opcode for case in CASES for command in case.commands} == set(CODES)


def test_every_backward_opcode_has_a_gradient_check():
    backwards = {opcode for opcode in CODES if "backward" in opcode}
    backwards |= {"store_sample", "col2im", "add_into", "subtract_into"}
    assert backwards <= {command.opcode for pair in PAIRS for command in pair.backward.commands}


def test_no_two_cases_share_a_tensor():
    names = [name for case in CASES for name in case.tensors]
    assert len(names) == len(set(names))


def test_the_oracles_threefry_gives_the_published_answers():
    assert threefry((0, 0), (0, 0)) == (0x6B200159, 0x99BA4EFE)
    assert threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)) == (0xC4923A9C, 0x483DF7A0)
