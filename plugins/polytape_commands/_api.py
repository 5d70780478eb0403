"""The package's public names, which are imported on first use."""

from polytape_commands._buffer import CommandBuffer, Slot
from polytape_commands._host import add_into
from polytape_commands._listing import decode
from polytape_commands._markov import markov_count, markov_normalize, markov_predict
from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import CommandError
from polytape_commands._run import lower, run

__all__ = [
    "CommandBuffer",
    "CommandError",
    "Slot",
    "add_into",
    "decode",
    "lower",
    "markov_count",
    "markov_normalize",
    "markov_predict",
    "run",
]

for _opcode in OPCODES.values():
    globals()[f"OP_{_opcode.name}"] = _opcode.code
    __all__.append(f"OP_{_opcode.name}")
