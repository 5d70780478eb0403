"""To write `docs/opcodes.md` from the table: `python -m tests.commands.test_opcodes_page`."""

import inspect

from polytape_commands._opcodes import OPCODES
from tests.support import ROOT

PAGE = ROOT / "docs" / "opcodes.md"
HEAD = """\
# Opcodes

The operands of each [command](commands.md) are in the order of its bytes, by the names that its
method takes. A plain name is a tensor, which is in bold if it is written; `?` marks one that may be
absent and `[]` a list. `g` is the gradient that comes in, and "its gradient" is that of the forward
opcode above. `=` overwrites, and `+=` accumulates.

| Code | Name | Operands | Does |
|---|---|---|---|
"""


def shown(name, field):
    if field.wire not in ("name", "names"):
        return f"{name}: {field.wire}"
    name += "?" * field.optional + "[]" * (field.wire == "names")
    return f"**{name}**" if field.written else name


def page():
    rows = []
    for code, opcode in sorted(OPCODES.items()):
        operands = ", ".join(shown(*item) for item in opcode.fields.items())
        does = inspect.getdoc(opcode.function).replace("\n\n", ". ").replace("\n", " ")
        does = does.removesuffix(".").replace("*", r"\*")
        rows.append(f"| {code} | {opcode.name} | {operands} | {does} |\n")
    return HEAD + "".join(rows)


def test_the_page_is_the_table():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
