"""The `run` and `convert` commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from polytape._base.dtypes import Spec
from polytape._base.errors import ArgumentError, TapeError
from polytape._cli.arrays import InputOption, ShapeOption, examples, read_inputs, write_npz
from polytape._cli.tapes import describe
from polytape._engine.engine import Engine
from polytape._plugins.importers import load, takes_inputs
from polytape._tape.tape import Tape
from polytape._tensor.tensor import take_apart
from polytape.console import DeviceOption, JsonOption, print_json


def run(
    file: Annotated[Path, typer.Argument(help="A tape or an ONNX model.")],
    inputs: InputOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npz", help="Where to write the outputs."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a tape or a model once, and list its outputs or write them to a file.

    A file is read as ONNX if its name ends in .onnx. Each input must have
    exactly the expected dtype; for bfloat16, save an ml_dtypes array. Pickles
    are never read.

    Outputs keep their names, and a tape's unnamed ones are called output, or
    output.0 and so on. bfloat16 is written as float32. The output file is
    replaced atomically.
    """
    _check_output(output, ".npz", file)
    given, imported = read_inputs(inputs), takes_inputs(file)
    try:
        tape = load(file, given if imported else None)
    except TapeError as error:
        raise TapeError(f"{error}: pass --input NAME=FILE.npy" if imported else error) from None
    # An importer has checked the names, and may have folded some inputs into the tape.
    if not imported and (extra := [name for name in given if name not in tape.arguments]):
        raise ArgumentError(f"{file} has no input {extra[0]!r}; it takes ({_arguments(tape)})")
    if missing := [name for name in tape.arguments if name not in given]:
        raise ArgumentError(
            f"{file} takes ({_arguments(tape)}): pass --input {missing[0]}=FILE.npy"
        )
    with Engine(device) as engine:
        result = engine.run(tape, *(given[name] for name in tape.arguments))
        tensors, _ = take_apart(result)
        found = [(name, x.numpy()) for name, x in zip(tape.outputs, tensors, strict=True)]
    arrays = dict(found)
    if len(arrays) != len(found):
        raise ArgumentError(
            f"two outputs have the same name: {', '.join(name for name, _ in found)}"
        )
    if output is not None:
        write_npz(output, arrays)
    if as_json:
        listed = [{"name": name, "shape": x.shape, "dtype": x.dtype.name} for name, x in found]
        written = output and str(output)
        return print_json({"device": engine.device.id, "outputs": listed, "file": written})
    for name, x in found:
        typer.echo(f"{name}: {Spec(x.shape, x.dtype)}")
    typer.echo(f"Ran on {engine.device.id}" + (f", and wrote {output}" if output else ""))


def convert(
    file: Annotated[Path, typer.Argument(help="An ONNX model.")],
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.tape", help="By default, NAME.tape here."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a model to a tape. Dynamic shapes stay so, and need an --input or a --shape."""
    given = examples(inputs, shapes)
    tape, output = load(file, given), output or Path(f"{file.stem}.tape")
    _check_output(output, ".tape", file)
    tape.save(output)
    fixed = [name for name in given if name not in tape.arguments]
    if as_json:
        report = describe(tape)
        ports = {key: report[key] for key in ("arguments", "outputs")}
        return print_json({"file": str(output), **ports, "fixed": fixed})
    typer.echo(f"Wrote {output}, which takes ({_arguments(tape)})")
    if fixed:
        typer.echo(f"It is valid only for the given {', '.join(fixed)}")


def _check_output(output: Path | None, suffix: str, source: Path) -> None:
    """Require the suffix, so that a typo cannot overwrite a model, its data or an input."""
    if output is not None and output.suffix.lower() != suffix:
        raise ArgumentError(f"--output must be a {suffix} file, not {output}")
    if output is not None and output.exists() and output.samefile(source):
        raise ArgumentError(f"the output would replace {source} itself: pass another --output")


def _arguments(tape: Tape) -> str:
    pairs = zip(tape.arguments, tape.graph.inputs, strict=False)
    return ", ".join(f"{name}: {tape.graph.values[value]}" for name, value in pairs)
