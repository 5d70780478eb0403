"""What every step is to the runtime, and how its arguments refer to parameters and values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import polytape as pt
from polytape.op import Spec
from polytape_pipeline._errors import listed
from polytape_pipeline._parameters import Parameter, Snapshot
from polytape_pipeline._ports import Output
from polytape_pipeline._values import Data

T = TypeVar("T")
EVERYTHING = ("*",)  # As the inputs: all that the stage holds.
_REFERENCES = ("param", "tensor", "shape", "size")


@dataclass
class Given:
    """What a step works on: `inputs` for its `keys`, and what its arguments refer to.

    An optional input that is absent is None.
    """

    keys: Sequence[str]
    inputs: Sequence[Any]
    referred: Mapping[str, Any]
    measured: Mapping[str, Spec]
    parameters: Snapshot

    def resolved(self, argument: Any) -> Any:
        """An argument, or what it refers to."""
        match reference(argument):
            case "param", name:
                return self.parameters.setting(name).value
            case "tensor", key:
                return self.referred[key]
            case "shape", key:
                return self.measured[key].shape
            case "size", key:
                return self.measured[key].size
        return argument


class Recording(Protocol):
    """What a pipeline lends a step while it is recorded."""

    engine: pt.Engine
    ports: Mapping[str, Output]

    def parameter(self, name: str) -> Any:
        """A tensor that has its value in each replay, or the value if the step bakes that in."""

    def state(self, key: str, spec: Spec) -> pt.Tensor:
        """A tensor that starts as zeros, and lasts from one frame of a stream to the next."""

    def once(self, make: Callable[[], T]) -> T:
        """What `make` gave for this step and pipeline. It is called outside the recording."""


class Step:
    """It reads `inputs`, and the keys that its `arguments` refer to."""

    takes_absent = False
    keeps_pixels = False  # Whether it is known to leave the shape of an image's pixels as it is.

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        arguments: Iterable[Any] = (),
    ) -> None:
        self.name, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        found = list(dict.fromkeys(filter(None, map(reference, arguments))))
        self.parameters = tuple(name for kind, name in found if kind == "param")
        self.referred = tuple(key for kind, key in found if kind == "tensor")
        self.measured = tuple(key for kind, key in found if kind in ("shape", "size"))

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.inputs, *self.referred, *self.measured)

    @property
    def written(self) -> Sequence[str]:
        """The keys that it is known to write, in order."""
        return self.outputs

    def given(
        self, keys: Sequence[str], data: Sequence[Any], specs: Sequence[Spec], parameters: Snapshot
    ) -> Given:
        """`data` is of the keys and then of what it refers to, and `specs` of what it measures."""
        referred = dict(zip(self.referred, data[len(keys) :], strict=True))
        measured = dict(zip(self.measured, specs, strict=True))
        return Given(keys, data[: len(keys)], referred, measured, parameters)

    def check(self, declared: Mapping[str, Parameter]) -> None:
        """Raise if it cannot run in a stage with these parameters."""

    def named(self, result: Any) -> list[Any]:
        """A function's result, as an item for each output."""
        if isinstance(result, Mapping):
            if missing := [key for key in self.outputs if key not in result]:
                raise pt.ArgumentError(f"it must give {missing[0]!r}, and gave {listed(result)}")
            return [result[key] for key in self.outputs]
        if not self.outputs:
            return []
        if result is None:
            raise pt.DTypeError("it returned None: return its result, or give it outputs=()")
        several = isinstance(result, tuple) or (isinstance(result, list) and len(self.outputs) > 1)
        found = list(result) if several else [result]
        if len(found) != len(self.outputs):
            raise pt.ArgumentError(
                f"it gave {len(found)} results for the outputs {listed(self.outputs)}"
            )
        return found


class DeviceStep(Step):
    """It is recorded onto a tape with its neighbours, and gives a value for each of `written`."""

    backend: str | None = None  # The only one that can run it.
    keeps_state = False

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        """The parameters that it reads, and for each whether its value is baked in."""
        return {}

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        raise NotImplementedError


class HostStep(Step):
    """It calls `function` on arrays, by its `executor`."""

    function: Callable[..., Any]
    executor = "inline"
    workers = 1
    takes_frames = True

    def run(self, function: Callable[..., Any], given: Given) -> Mapping[str, Data]:
        """The values that it writes, by key. `function` is its own, or stands in for that."""
        raise NotImplementedError


def reference(argument: Any) -> tuple[str, str] | None:
    if isinstance(argument, str):
        kind, colon, name = argument.partition(":")
        if colon and kind in _REFERENCES:
            return kind, name
    return None


def keywords_of(function: Callable[..., Any], inputs: int, known: Collection[str]) -> list[str]:
    """The parameters that a function names, after so many arguments. `**` names them all."""
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some that are written in C tell nothing.
        return []
    taken = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    gathers = any(p.kind == p.VAR_KEYWORD for p in found)
    # A module's call takes anything, and passes it on to `forward`.
    if gathers and callable(forward := getattr(function, "forward", None)):
        return keywords_of(forward, inputs, known)
    named = {p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return [name for name in known if (gathers or name in named) and name not in taken[:inputs]]
