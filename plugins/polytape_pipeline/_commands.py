"""`polytape pipeline`."""

from __future__ import annotations

import importlib
import json
import runpy
import sys
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import polytape as pt
import polytape_pipeline
from polytape.console import DeviceOption, JsonOption, print_json

group = typer.Typer(
    name="pipeline", help="Check, draw and run JSON networks.", no_args_is_help=True
)

FileArgument = Annotated[Path, typer.Argument(help="A network in JSON.")]
ImportOption = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module or a .py file that registers ops."),
]


@group.command()
def validate(file: FileArgument, imports: ImportOption = None, as_json: JsonOption = False) -> None:
    """List a network's errors and warnings. The exit status is 1 if it has errors."""
    _import(imports)
    report = polytape_pipeline.validate(file)
    if as_json:
        print_json(report.to_dict())
    else:
        for issue in (*report.errors, *report.warnings):
            typer.echo(str(issue))
        typer.echo(f"{file} is {'valid' if report.ok else 'not valid'}")
    raise typer.Exit(not report.ok)


@group.command()
def show(file: FileArgument, imports: ImportOption = None) -> None:
    """Print a network's graph as Mermaid text."""
    _import(imports)
    typer.echo(polytape_pipeline.load_network(file).mermaid())


@group.command()
def schema() -> None:
    """Print the JSON Schema of a network."""
    print_json(polytape_pipeline.network_schema())


def _ratio(text: str) -> Fraction:
    with suppress(ValueError, ZeroDivisionError):
        if (ratio := Fraction(text)) > 0:
            return ratio
    raise typer.BadParameter(f"it is a ratio above 0, such as 4/3, not {text!r}")


@group.command()
def run(
    file: FileArgument,
    source: Annotated[Path, typer.Option("--input", "-i", metavar="CLIP", help="Video or sound.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="CLIP", help="Where to write.")],
    pipeline: Annotated[
        str | None, typer.Option(help="The pipeline that takes the clip, if there are several.")
    ] = None,
    result: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to write, if there are several.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="STAGE.NAME=VALUE", help="A parameter.")
    ] = None,
    folders: Annotated[
        list[Path] | None, typer.Option("--allow-folder", help="Another folder for its assets.")
    ] = None,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", help="A host for its assets.")
    ] = None,
    skip_damage: Annotated[
        bool, typer.Option("--skip-damage", help="Leave out damaged frames instead of failing.")
    ] = False,
    no_audio: Annotated[
        bool, typer.Option("--no-audio", help="Leave out a video's sound.")
    ] = False,
    pixel_aspect: Annotated[
        Fraction | None,
        typer.Option(parser=_ratio, metavar="W/H", help="The shape of the output's pixels."),
    ] = None,
    imports: ImportOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run every frame of a clip through a pipeline, and those that it is linked to, into a file."""
    from polytape_pipeline._clips import Clip, chain_of  # Slow to import.

    _import(imports)
    if target.exists() and source.exists() and target.samefile(source):
        raise pt.ArgumentError(f"the output would replace the input, {source}")
    options: dict[str, Any] = {"allow_folders": folders or (), "allow_hosts": hosts or ()}
    with (
        pt.Engine(device) as engine,
        polytape_pipeline.load_network(file, queue="process_all", keep=(), **options) as network,
    ):
        for setting in settings or ():
            _set(network, setting)
        began = time.perf_counter()
        clip = Clip(
            source, skip_damage=skip_damage, keeps_audio=not no_audio, pixel_aspect=pixel_aspect
        )
        frames = clip.run(chain_of(network, pipeline), result, target)
        seconds, id = time.perf_counter() - began, engine.device.id
    if as_json:
        print_json({"frames": frames, "seconds": seconds, "device": id, "output": str(target)})
    else:
        typer.echo(f"{frames} frames in {seconds:.2f} s on {id}, written to {target}")


def _import(names: list[str] | None) -> None:
    for name in names or ():
        if name.endswith(".py"):
            runpy.run_path(name)
            continue
        if "" not in sys.path:
            sys.path.append("")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise pt.ArgumentError(f"--import {name}: {error}") from None


def _set(network: polytape_pipeline.Network, setting: str) -> None:
    key, equals, text = setting.partition("=")
    found = [
        (stage.parameters, name, f"{pipeline.id}.{stage.id}.{name}")
        for pipeline in network.pipelines.values()
        for stage in pipeline.stages.values()
        for name in stage.parameters
    ]
    chosen = [x for x in found if key in (x[2], x[2].partition(".")[2])]
    if not equals or len(chosen) != 1:
        known = ", ".join(x[2] for x in chosen or found) or "none"
        raise pt.ArgumentError(
            f"--set takes [PIPELINE.]STAGE.NAME=VALUE for one parameter, not {setting!r}; "
            f"there are: {known}"
        )
    parameters, name, _ = chosen[0]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if isinstance(parameters[name], str) and not isinstance(value, str):
        value = text
    parameters[name] = value
