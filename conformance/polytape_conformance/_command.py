"""The `polytape conform` command."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

import polytape as pt
from polytape.console import DeviceOption, JsonOption, print_json
from polytape.plugin import write_atomically
from polytape_conformance import _suite


def conform(
    file: Annotated[Path | None, typer.Argument(help="Write the JSON report to this file.")] = None,
    device: DeviceOption = None,
    expression: Annotated[
        str, typer.Option("-k", help="Select cases by id, as in 'matmul and not float64'.")
    ] = "",
    programs: Annotated[
        int, typer.Option(min=0, help="Number of random programs.")
    ] = _suite.PROGRAMS,
    jobs: Annotated[int, typer.Option(min=1, help="Number of worker processes.")] = 1,
    as_json: JsonOption = False,
) -> None:
    """Check a device against the reference, for every registered op.

    The exit status is 1 if a case fails or crashes its process. The JSON report has the counts
    "passed", "failed" and "skipped", and the outcome of every case.
    """
    if file is not None and not as_json:
        raise pt.ArgumentError(f"use --device {file} for a device, or --json {file} for a report")
    with pt.Engine(device) as engine:
        info = engine.device
    selected = _suite.cases(expression, programs)
    if not selected:
        raise pt.ArgumentError(
            f"no case matches {expression!r}; ids look like op/add/float32/eager or program/00001"
        )
    if file is not None and not file.exists():
        file.touch()  # A path that cannot be written should fail now, not after the run.
        file.unlink()
    if info.kind == "host":
        typer.echo(f"{info.id} runs no kernels: test ops on another device too", err=True)
    running = _suite.run(expression, programs, info.id, jobs)
    outcomes = list(
        track(running, f"Checking {info.id}", len(selected), console=Console(stderr=True))
    )
    tally = Counter(outcome.status for outcome in outcomes)
    counts = {"passed": tally["passed"], "failed": tally["failed"], "skipped": tally["skipped"]}
    report = {
        "device": info.id,
        "name": info.name,
        "driver": info.driver,
        **counts,
        "cases": list(map(asdict, outcomes)),
    }
    if file is not None:
        write_atomically(file, [json.dumps(report, indent=2).encode()])
    if as_json and file is None:
        print_json(report)
    else:
        _print_text(outcomes, info.id)
        typer.echo(f"{info}: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    raise typer.Exit(1 if counts["failed"] else 0)


def _print_text(outcomes: list[_suite.Outcome], device: str) -> None:
    reasons = Counter(outcome.message for outcome in outcomes if outcome.status == "skipped")
    for reason, count in reasons.items():
        typer.echo(f"SKIPPED {count}: {reason}")
    for outcome in outcomes:
        if outcome.status == "failed":
            typer.echo(f"FAILED {outcome.id}: {outcome.message}")
            typer.echo(f"  repeat it with: {_suite.repeat_command(outcome.id, device)}")
