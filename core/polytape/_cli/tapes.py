"""The `inspect` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from polytape._base.errors import ArgumentError, TapeError, UnsupportedError
from polytape._base.symbolic.sizes import is_size
from polytape._cli.arrays import InputOption, ShapeOption, examples
from polytape._engine.engine import Engine
from polytape._engine.program import Program
from polytape._plugins.importers import load, takes_inputs
from polytape._plugins.loader import installed
from polytape._profiling.profile import Profile
from polytape._profiling.text import plain_table
from polytape._tape.tape import Tape
from polytape.console import DeviceOption, JsonOption, print_json


def inspect(
    file: Annotated[Path, typer.Argument(help="A tape, an ONNX model or a file of commands.")],
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    device: DeviceOption = None,
    source: Annotated[bool, typer.Option("--source", help="Show each kernel's source.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel, and compare it with its roofline.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option("--trace", help="Profile, and write a Chrome trace (.json).")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Decode a tape. With --device, --source, --profile or --trace, list its kernels too.

    For an ONNX model with dynamic shapes, --input and --shape give the example
    sizes, at which the kernels are listed. Without these, it lists the model's
    inputs, outputs and ops. For an unsupported model, it lists the ops and the
    reasons.

    With --json, each entry of "kernels" has the fields of a profile's record.
    It has the source only with --source, and the times only with --profile.
    That option also adds "profile", which has the totals, the ceilings and all
    "launches", including host steps.
    """
    if trace is not None and trace.suffix.lower() != ".json":
        raise ArgumentError(f"--trace writes a file that ends in .json, not {trace}")
    profile = profile or trace is not None
    compiled = bool(device or source or profile)
    try:
        tape = load(file, examples(inputs, shapes))
    except (TapeError, UnsupportedError):
        if takes_inputs(file) and (inputs or shapes or compiled):
            raise
        found = next(filter(None, (show(file) for show in installed().found["inspectors"])), None)
        if found is None:
            raise
        if compiled:
            raise ArgumentError(f"{file} can be listed, but only a tape has kernels") from None
        return print_json(found[1]) if as_json else typer.echo(found[0])
    if not compiled:
        return print_json(describe(tape)) if as_json else typer.echo(tape)
    with Engine(device) as engine:
        program = engine.compile(tape)
        timed = program.profile() if profile else None
        if timed is not None and trace is not None:
            timed.save_trace(trace)
        if as_json:
            launches = _report(program, timed, source=source)
            return print_json(describe(tape) | {"device": engine.device.id} | launches)
        typer.echo(tape)
        _show(engine.device.id, program, timed, source=source)


def describe(tape: Tape) -> dict[str, Any]:
    graph = tape.graph

    def describe_value(value: int, **more: str) -> dict[str, Any]:
        shape, dtype = graph.values[value]
        return {**more, "shape": [str(n) if is_size(n) else n for n in shape], "dtype": dtype.name}

    names = (*tape.arguments, *(state.name for state in tape.state))
    inputs = [
        describe_value(value, name=name) for name, value in zip(names, graph.inputs, strict=True)
    ]
    return {
        "arguments": inputs[: len(tape.arguments)],
        "state": inputs[len(tape.arguments) :],
        "outputs": [describe_value(value) for value in graph.outputs],
        "commands": [command.op.name for command in graph.commands],
    }


def _report(program: Program, timed: Profile | None, *, source: bool) -> dict[str, Any]:
    kernels = program.kernels if timed is None else [x for x in timed if x.kind != "host"]
    report = {
        "kernels": [x.to_dict() | ({"source": x.source} if source else {}) for x in kernels],
        "host_steps": program.host_steps,
        "arena_bytes": program.arena_bytes,
    }
    return report if timed is None else report | {"profile": timed.to_dict()}


def _show(device: str, program: Program, timed: Profile | None, *, source: bool) -> None:
    kernels = program.kernels
    typer.echo(f"\n{device}: {len(kernels)} kernels, {program.arena_bytes} arena bytes")
    if timed:
        typer.echo(timed)
    elif not kernels:
        typer.echo("To see kernels, pass a --device that runs them: see `polytape devices`.")
    else:
        if program.host_steps:
            typer.echo(f"On the host: {', '.join(program.host_steps)}")
        typer.echo(plain_table(kernels))
    for i, kernel in enumerate(timed or kernels) if source else ():
        typer.echo(f"\n// launch {i}: {kernel.name}\n{kernel.source}")
