"""The `polytape pipeline` commands."""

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
    name="pipeline", help=("Validate, draw and run JSON networks."), no_args_is_help=True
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
    """Print a network's graph as a Mermaid flowchart.

    Dotted links only set an input, and thick links also queue a run.
    """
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
    raise typer.BadParameter(f"expected a positive ratio such as 4/3, not {text!r}")


# Typer keeps the line breaks of a docstring, which would wrap badly in a narrow terminal.
_RUN_HELP = (
    "Run every frame of a clip through a network, and write the results to a file.\n\n"
    "No frame is dropped, whatever the queue strategy. Frames follow one chain of autorun "
    "links to its last pipeline, one at a time. Progress goes to stderr. After an error, an "
    "existing output file is left unchanged.\n\n"
    "Each frame is the input named 'input': float32 RGB of shape (H, W, 3), from 0 to 255. "
    "The output has the same scale and 1, 3 or 4 channels. It keeps the timestamps, "
    "orientation, pixel aspect and audio of the clip. An audio-only file is processed in "
    "chunks of shape (channels, samples).\n\n"
    "Give --pixel-aspect if a shader or a registered op resizes an anamorphic clip, or "
    "stretches or transposes the picture within the same size."
)


@group.command(help=_RUN_HELP)
def run(
    file: FileArgument,
    source: Annotated[
        Path, typer.Option("--input", "-i", metavar="CLIP", help=("Video or audio."))
    ],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="CLIP", help="Where to write.")],
    pipeline: Annotated[
        str | None, typer.Option(help=("The pipeline that reads the clip, if there are several."))
    ] = None,
    result: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to write, if there are several.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="STAGE.NAME=VALUE", help="A parameter; prefix PIPELINE. if ambiguous."
        ),
    ] = None,
    folders: Annotated[
        list[Path] | None,
        typer.Option("--allow-folder", help=("Another folder to allow assets from.")),
    ] = None,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", help=("A host to allow assets from."))
    ] = None,
    skip_damage: Annotated[
        bool, typer.Option("--skip-damage", help=("Skip corrupt frames instead of failing."))
    ] = False,
    no_audio: Annotated[
        bool, typer.Option("--no-audio", help=("Drop the audio of a video."))
    ] = False,
    pixel_aspect: Annotated[
        Fraction | None,
        typer.Option(parser=_ratio, metavar="W/H", help=("The output's pixel aspect ratio.")),
    ] = None,
    imports: ImportOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    from polytape_pipeline._transcode import Clip, autorun_chain  # Slow to import.

    _import(imports)
    if target.exists() and source.exists() and target.samefile(source):
        raise pt.ArgumentError(
            f"the output would overwrite the input, {source}: choose another path"
        )
    options: dict[str, Any] = {"allow_folders": folders or (), "allow_hosts": hosts or ()}
    with (
        pt.Engine(device) as engine,
        polytape_pipeline.load_network(file, queue="process_all", keep=(), **options) as network,
    ):
        for setting in settings or ():
            _set(network, setting)
        start_time = time.perf_counter()
        clip = Clip(
            source, skip_damage=skip_damage, keeps_audio=not no_audio, pixel_aspect=pixel_aspect
        )
        frames = clip.run(autorun_chain(network, pipeline), result, target)
        seconds, id = time.perf_counter() - start_time, engine.device.id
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
            f"--set takes [PIPELINE.]STAGE.NAME=VALUE for exactly one parameter, not {setting!r}; "
            f"available: {known}"
        )
    parameters, name, _ = chosen[0]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if isinstance(parameters[name], str) and not isinstance(value, str):
        value = text
    parameters[name] = value
