"""The opcode reference is generated. To rewrite it: python -m tests.commands.test_opcodes_page"""

import inspect

from polytape_commands._opcodes import OPCODES
from tests.support import ROOT

PAGE = ROOT / "docs" / "reference" / "opcodes.md"
HEAD = """\
# Opcodes

This page lists the opcodes of [command buffers](../commands.md). Operands are in the order in
which they are encoded, under the names that the `CommandBuffer` methods take.

- An operand without a type is a float32 tensor. **Bold** marks an output, `?` an optional tensor,
  and `[]` a list of tensors. `g` is the incoming gradient.
- `=` overwrites an output, and `+=` accumulates into it.
- A shape may differ from the expected one by axes of size 1, as long as that is unambiguous. Where
  an entry says "flat", only the number of elements matters. Row-wise opcodes treat a vector as one
  row.
- A command reads all its inputs before it writes, so one tensor can serve as several operands.
  Outputs are written in operand order.
- Indices are floats, truncated toward zero. The backward opcodes and MARKOV_COUNT skip an index
  that is negative, NaN or too large. Such an index gives zeros in EMBEDDING_FORWARD, and NaN in
  CROSS_ENTROPY_FORWARD and MARKOV_PREDICT.
- STORE_SAMPLE and SLICE_ROW_BACKWARD take time in proportion to the whole tensor, not just the
  row.

| Code | Name | Operands | Effect |
|---|---|---|---|
"""


def format_operand(name, field):
    if field.wire not in ("name", "names"):
        return f"{name}: {field.wire}"
    if field.optional:
        name += "?"
    if field.wire == "names":
        name += "[]"
    return f"**{name}**" if field.written else name


def page():
    rows = []
    for code, opcode in sorted(OPCODES.items()):
        operands = ", ".join(format_operand(*item) for item in opcode.fields.items())
        effect = inspect.getdoc(opcode.function).replace("\n\n", ". ").replace("\n", " ")
        effect = effect.removesuffix(".").replace("*", r"\*")
        rows.append(f"| {code} | {opcode.name} | {operands} | {effect} |\n")
    return HEAD + "".join(rows)


def test_the_reference_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
