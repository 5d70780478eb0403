"""What a plugin can contribute."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pluggy

from polytape._base.op import Op
from polytape._device import Backend, KernelDevice, Limits
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

API_VERSION = 1

hookspec = pluggy.HookspecMarker("polytape")
hookimpl = pluggy.HookimplMarker("polytape")

CandidateSource = Callable[[Graph, KernelDevice, Limits], Iterable[Candidate]]


@hookspec
def polytape_backends() -> Iterable[Backend]:
    """Backends, each with a `name` of its own."""
    return ()


@hookspec
def polytape_ops() -> Iterable[Op]:
    """Ops, each with a `name` of its own."""
    return ()


@hookspec
def polytape_candidates() -> Iterable[CandidateSource]:
    """Functions `(body, device, limits)` that offer more ways to run a fused group."""
    return ()


@hookspec
def polytape_passes() -> Iterable[Callable[[Graph], Graph]]:
    """Rewrites of a graph, applied before it is compiled. They keep its inputs and results."""
    return ()


@hookspec
def polytape_importers() -> Iterable[tuple[str, Callable[..., Any]]]:
    """Pairs of a file suffix, such as `.onnx`, and a function from a path to a tape.

    A function with a parameter `inputs` gets a dict of examples: arrays, or tuples for shapes.
    """
    return ()


@hookspec
def polytape_inspectors() -> Iterable[Callable[[Path], tuple[str, dict[str, Any]] | None]]:
    """For `polytape inspect` of a file that is no tape: its text and its JSON, or None."""
    return ()


@hookspec
def polytape_commands() -> Iterable[Callable[..., None]]:
    """Functions that become commands of `polytape`, by their names, as Typer reads them.

    A `typer.Typer` with a name is a group of commands.
    """
    return ()
