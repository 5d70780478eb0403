"""The public API as lines of text. `python -m tests.api.surface` writes them to `api.txt`.

The lines hold what the manual shows: the API reference's names and signatures, the command line's
flags, and the names under which tapes store ops.
"""

from pathlib import Path

import griffe
import typer.main

from polytape._base.registry import registry
from polytape._cli import application
from tools import reference

PINNED = Path(__file__).with_name("api.txt")


def _signature(function):
    """Return the parameters without their annotations, which may be made more precise."""
    parameters = [
        griffe.Parameter(parameter.name, kind=parameter.kind, default=parameter.default)
        for parameter in function.parameters
        if parameter.name not in ("self", "cls")
    ]
    return griffe.Function("", parameters=griffe.Parameters(*parameters)).signature()


def _object_lines(shown):
    if not shown.is_class:
        yield shown.path + (_signature(shown) if shown.is_function else "")
        return
    members = dict(shown.members)
    constructor = members.pop("__init__", None)
    bases = "".join(f" < {base}" for base in shown.bases)
    yield shown.path + (_signature(constructor) if constructor else "") + bases
    yield from (f"{shown.path}.{name}" for name in reference.described_attributes(shown))
    for member in members.values():
        yield from _object_lines(member)


def _command_lines(command, name):
    for parameter in command.params:
        yield f"$ {name} {'/'.join(parameter.opts + parameter.secondary_opts)}"
    for key, inner in getattr(command, "commands", {}).items():
        yield f"$ {name} {key}"
        yield from _command_lines(inner, f"{name} {key}")


def lines():
    objects = [shown for page in reference.load().values() for shown in page]
    names = {line for shown in objects for line in _object_lines(shown)}
    commands = _command_lines(typer.main.get_command(application()), "polytape")
    ops = [f"op {op.name}" for op in registry.all() if registry.plugin_of(op.name)]
    return [*sorted(names), *sorted(commands), *sorted(ops)]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
