"""The commands that work on a tape file."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from polytape._base.errors import ArgumentError, TapeError, UnsupportedError
from polytape._cli.arrays import InputOption, ShapeOption, examples
from polytape._engine.engine import Engine
from polytape._engine.extensions import load, takes_inputs
from polytape._engine.plugins import installed
from polytape._engine.program import Program
from polytape._tape.tape import Tape
from polytape.console import DeviceOption, JsonOption, print_json, print_table


def inspect(
    file: Annotated[Path, typer.Argument(help="A tape, an ONNX model or a file of commands.")],
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    device: DeviceOption = None,
    source: Annotated[bool, typer.Option("--source", help="Show each kernel's source.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Decode a tape. With --device, --source or --profile, compile it and list its kernels too."""
    try:
        tape = load(file, examples(inputs, shapes))
    except (TapeError, UnsupportedError):
        if takes_inputs(file) and (inputs or shapes or device or source or profile):
            raise
        found = next(filter(None, (show(file) for show in installed().found["inspectors"])), None)
        if found is None:
            raise
        if device or source or profile:
            raise ArgumentError(f"{file} can be listed, but only a tape has kernels") from None
        return print_json(found[1]) if as_json else typer.echo(found[0])
    report = describe(tape)
    if device or source or profile:
        with Engine(device) as engine:
            report |= {
                "device": engine.device.id,
                **_kernels(engine.compile(tape), source, profile),
            }
    if as_json:
        return print_json(report)
    typer.echo(tape)
    if "device" not in report:
        return
    kernels = report["kernels"]
    typer.echo(f"\n{report['device']}: {len(kernels)} kernels, {report['arena_bytes']} arena bytes")
    if not kernels:
        typer.echo("To see kernels, pass a --device that runs them: see `polytape devices`.")
    elif report["host_steps"]:
        typer.echo(f"On the host: {', '.join(report['host_steps'])}")
    if kernels:
        rows = [
            (
                i,
                k["workgroups"],
                *([f"{k['seconds'] * 1e6:.1f}"] if profile else []),
                "; ".join(k["parts"]),
            )
            for i, k in enumerate(kernels)
        ]
        print_table(("launch", "workgroups", *(["microseconds"] if profile else []), "parts"), rows)
    for i, kernel in enumerate(kernels if source else ()):
        typer.echo(f"\n// launch {i}: {kernel['name']}\n{kernel['source']}")


def describe(tape: Tape) -> dict[str, Any]:
    graph = tape.graph

    def typed(value: int, **more: str) -> dict[str, Any]:
        return {**more, "shape": graph.values[value].shape, "dtype": graph.values[value].dtype.name}

    names = (*tape.arguments, *(state.name for state in tape.state))
    inputs = [typed(value, name=name) for name, value in zip(names, graph.inputs, strict=True)]
    return {
        "arguments": inputs[: len(tape.arguments)],
        "state": inputs[len(tape.arguments) :],
        "outputs": [typed(value) for value in graph.outputs],
        "commands": [command.op.name for command in graph.commands],
    }


def _kernels(program: Program, source: bool, profile: bool) -> dict[str, Any]:
    kernels = [asdict(kernel) for kernel in program.kernels]
    for kernel, timed in zip(kernels, program.profile() if profile else (), strict=False):
        kernel["seconds"] = timed.seconds
    for kernel in () if source else kernels:
        del kernel["source"]
    return {
        "kernels": kernels,
        "host_steps": program.host_steps,
        "arena_bytes": program.arena_bytes,
    }
