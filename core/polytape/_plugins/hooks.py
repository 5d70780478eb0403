"""The hooks that a plugin can implement."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pluggy

from polytape._base.op import Op
from polytape._device import Backend
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

API_VERSION = 1

hookspec = pluggy.HookspecMarker("polytape")
hookimpl = pluggy.HookimplMarker("polytape")

CandidateSource = Callable[[Graph, DeviceSpec], Iterable[Candidate]]


@hookspec
def polytape_backends() -> Iterable[Backend]:
    """Return backends. Each needs a unique `name`."""
    return ()


@hookspec
def polytape_ops() -> Iterable[Op]:
    """Return ops. Each needs a unique `name`."""
    return ()


@hookspec
def polytape_candidates() -> Iterable[CandidateSource]:
    """Return functions `(body, spec)` that offer kernels for a fusion group.

    Each function returns `kernel.Candidate`s. `library_matmul` wraps a BLAS call as a candidate,
    and `library_attention` describes attention over plain strides as a `PlainAttention`. A `Call`
    whose handle is a `Source` is a kernel in the device's own language. Without autotuning, a
    `preferred` candidate is chosen first.
    """
    return ()


@hookspec
def polytape_passes() -> Iterable[Callable[[Graph], Graph]]:
    """Return functions that rewrite a graph before it is compiled for a kernel device.

    A pass must keep the graph's inputs and results. `GraphBuilder` builds the new graph one
    `Command` at a time.
    """
    return ()


@hookspec
def polytape_importers() -> Iterable[tuple[str, Callable[..., Any]]]:
    """Return pairs of a file suffix, such as `.onnx`, and a function from a path to a tape.

    They serve `polytape.load` and the commands `run`, `convert` and `inspect`. A function with a
    parameter `inputs` receives a dict of examples, each an array or a shape, and must check their
    names.
    """
    return ()


@hookspec
def polytape_inspectors() -> Iterable[Callable[[Path], tuple[str, dict[str, Any]] | None]]:
    """Return functions that describe a file that is not a tape, for `polytape inspect`.

    Each takes a path and returns `(text, JSON data)`, or None if it does not know the file.
    """
    return ()


@hookspec
def polytape_commands() -> Iterable[Callable[..., None]]:
    """Return functions that become subcommands of `polytape`, as Typer interprets them.

    A `typer.Typer` with a name becomes a group of commands. `polytape.console` has shared options.
    """
    return ()
