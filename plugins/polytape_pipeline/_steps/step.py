"""The base classes of steps, and the resolution of `param:` and `tensor:` style references."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import polytape as pt
from polytape.op import Spec
from polytape_pipeline._errors import join_names
from polytape_pipeline._parameters import Parameter, Snapshot
from polytape_pipeline._ports import Output
from polytape_pipeline._values import Data

T = TypeVar("T")
ALL_KEYS = ("*",)  # As a step's inputs, this selects every value in the stage.
_REFERENCES = ("param", "tensor", "shape", "size")


@dataclass
class StepArguments:
    """The arguments of one call of a step.

    Attributes:
        keys: The keys that the step reads.
        inputs: The value for each key, or None for a missing optional input.
        tensor_refs: The values of its `tensor:` references.
        shape_refs: The specs of its `shape:` and `size:` references.
        parameters: The stage's parameters for this run.
    """

    keys: Sequence[str]
    inputs: Sequence[Any]
    tensor_refs: Mapping[str, Any]
    shape_refs: Mapping[str, Spec]
    parameters: Snapshot

    def resolved(self, argument: Any) -> Any:
        """Return the target of a reference, or any other argument unchanged."""
        match reference(argument):
            case "param", name:
                return self.parameters.setting(name).value
            case "tensor", key:
                return self.tensor_refs[key]
            case "shape", key:
                return self.shape_refs[key].shape
            case "size", key:
                return self.shape_refs[key].size
        return argument


class Recording(Protocol):
    """The services that a pipeline offers to a step while it is being recorded."""

    engine: pt.Engine
    ports: Mapping[str, Output]

    def parameter(self, name: str) -> Any:
        """Return a tensor that tracks a parameter across replays, or its value if baked in."""

    def state(self, key: str, spec: Spec) -> pt.Tensor:
        """Return a tensor that starts as zeros and persists between the frames of a stream."""

    def once(self, make: Callable[[], T]) -> T:
        """Call `make` once for this step and pipeline, outside the recording, and cache it."""


class Step:
    """A step, which reads `inputs` and the keys that its `arguments` refer to."""

    accepts_missing = False
    keeps_pixel_aspect = False  # Whether the step is known to preserve an image's pixel aspect.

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
        self.tensor_refs = tuple(key for kind, key in found if kind == "tensor")
        self.shape_refs = tuple(key for kind, key in found if kind in ("shape", "size"))

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.inputs, *self.tensor_refs, *self.shape_refs)

    @property
    def written(self) -> Sequence[str]:
        """The keys that the step is known to write, in order."""
        return self.outputs

    def bind(
        self, keys: Sequence[str], data: Sequence[Any], specs: Sequence[Spec], parameters: Snapshot
    ) -> StepArguments:
        """Bundle a call's arguments. `data` holds the inputs and then the `tensor:` references."""
        tensor_refs = dict(zip(self.tensor_refs, data[len(keys) :], strict=True))
        shape_refs = dict(zip(self.shape_refs, specs, strict=True))
        return StepArguments(keys, data[: len(keys)], tensor_refs, shape_refs, parameters)

    def check(self, declared: Mapping[str, Parameter]) -> None:
        """Raise an error if the step cannot run in a stage with these parameters."""

    def unpack(self, result: Any) -> list[Any]:
        """Unpack a function's return value into one item for each output."""
        if isinstance(result, Mapping):
            if missing := [key for key in self.outputs if key not in result]:
                raise pt.ArgumentError(
                    f"the function must return {missing[0]!r}, but returned {join_names(result)}"
                )
            return [result[key] for key in self.outputs]
        if not self.outputs:
            return []
        if result is None:
            raise pt.DTypeError(
                "the function returned None: return its result, or declare the step with outputs=()"
            )
        several = isinstance(result, tuple) or (isinstance(result, list) and len(self.outputs) > 1)
        found = list(result) if several else [result]
        if len(found) != len(self.outputs):
            raise pt.ArgumentError(
                f"the function returned {len(found)} results for the outputs "
                f"{join_names(self.outputs)}"
            )
        return found


class DeviceStep(Step):
    """A step that is recorded on a tape with its neighbours, with one result per `written` key."""

    backend: str | None = None  # Set if only one backend can run the step.
    keeps_state = False

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        """Map each parameter that the step reads to whether its value is baked into the tape."""
        return {}

    def record(self, given: StepArguments, tape: Recording) -> Sequence[Any]:
        raise NotImplementedError


class HostStep(Step):
    """A step that calls `function` on host arrays through its `executor`."""

    function: Callable[..., Any]
    executor = "inline"
    workers = 1
    takes_frames = True

    def run(self, function: Callable[..., Any], given: StepArguments) -> Mapping[str, Data]:
        """Return the results by key. `function` is the step's own, or a worker's proxy for it."""
        raise NotImplementedError


def reference(argument: Any) -> tuple[str, str] | None:
    """Parse a reference such as `"param:gain"` into its kind and name, or return None."""
    if isinstance(argument, str):
        kind, colon, name = argument.partition(":")
        if colon and kind in _REFERENCES:
            return kind, name
    return None


def parameter_keywords(
    function: Callable[..., Any], inputs: int, known: Collection[str]
) -> list[str]:
    """Return the `known` parameters in a function's signature after `inputs` positional ones.

    A function with `**kwargs` receives all of them.
    """
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some C functions have no signature.
        return []
    taken = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    gathers = any(p.kind == p.VAR_KEYWORD for p in found)
    # A module's `__call__` accepts anything and passes it on to `forward`.
    forward = getattr(function, "forward", None) if gathers else None
    if callable(forward):
        return parameter_keywords(forward, inputs, known)
    named = {p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return [name for name in known if (gathers or name in named) and name not in taken[:inputs]]
