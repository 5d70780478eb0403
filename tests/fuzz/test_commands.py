from hypothesis import given
from hypothesis import strategies as st

from polytape_commands._opcodes import OPCODES
from tests.fuzz import commands
from tests.fuzz.strategies import damaged, seeded

NAMES = st.sampled_from(list(commands.TENSORS))
SCALARS = {
    "int": st.integers(-1, 5) | st.sampled_from([2**31 - 1, -(2**31), 65536]),
    "float": st.floats(width=32) | st.sampled_from([0.0, 0.5, 1.0]),
    "bool": st.booleans(),
}


@st.composite
def command(draw):
    """Draw a command whose tensors have at most two shapes, so that they are often compatible."""
    opcode = OPCODES[draw(st.sampled_from(sorted(OPCODES)))]
    names = st.sampled_from(draw(st.lists(NAMES, min_size=1, max_size=2)))
    wires = SCALARS | {"name": names, "names": st.lists(names, max_size=3)}
    return opcode.name.lower(), [draw(wires[field.wire]) for field in opcode.fields.values()]


@seeded(200)
@given(damaged(commands))
def test_damaged_buffers(data):
    commands.check(data)


@seeded(200)
@given(st.lists(command(), max_size=2))
def test_any_opcode_on_any_operands(found):
    commands.check(commands.written(found))
