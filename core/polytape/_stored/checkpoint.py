"""Checkpoints: everything that a run needs to resume, in one safetensors file."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from polytape._base.errors import CheckpointError, DTypeError, PolytapeError, RecordingError
from polytape._engine.engine import Engine
from polytape._stored import encoding, route
from polytape._stored.tensors import File, read, save_safetensors
from polytape._tensor import context
from polytape._tensor.restore import assign_all
from polytape._tensor.tensor import Tensor, take_apart
from polytape.random import get_rng_state, set_rng_state

VERSION = 1


class _Accessor(NamedTuple):
    """The getter and setter for the state of an object that is restored in place."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _accessor(name: str, part: Any) -> _Accessor | None:
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return _Accessor(part.state_dict, part.load_state_dict)
    if isinstance(part, Tensor):
        return _Accessor(part.detach, lambda value: assign_all({name: (part, value)}))
    if isinstance(part, np.random.Generator):
        bits = part.bit_generator
        return _Accessor(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def _random_accessor(states: Iterable[Any]) -> _Accessor:
    """Access the random state of the parts' engine, or else of the current engine."""
    tensors = [tensor for state in states for tensor in take_apart(state)[0]]
    engine: Engine | None = tensors[0].device if tensors else None
    return _Accessor(lambda: get_rng_state(engine), lambda state: set_rng_state(state, engine))


def _check_call(random: bool) -> None:
    if not isinstance(random, bool):
        raise DTypeError(
            "random= selects whether to include the random state: give that part another name"
        )
    if context.recording.get() is not None:
        raise RecordingError("a checkpoint must be saved and loaded outside a jit function")


def save_checkpoint(path: File, /, *, random: bool = True, **parts: Any) -> None:
    """Save the state of a run to one safetensors file.

    The write is atomic, and needs host memory for twice the file's size. Gradients are not saved,
    so if you accumulate them, save after `optimizer.step()`.

    Each tensor is stored under its dotted path, such as `model.0.weight`,
    `optimizer.state.0.exp_avg` or `random`. In format version 1, the metadata has three entries:

    - `polytape.checkpoint` is the version.
    - `parts` is a JSON object with each part's state. In it, a tensor is `{"tensor": path, "shape":
      [...], "crc32": n}`, a tuple is `{"tuple": [...]}`, and a dict is `{"dict": [[key, value],
      ...]}`.
    - `parts.crc32` is the CRC-32 of that text, in decimal.

    Args:
        path: The file to write.
        random: Include the random state of the engine that the parts are on.
        **parts: What to save, under names of your choice. A part is an object with `state_dict` and
            `load_state_dict`, a tensor, a NumPy `Generator`, or plain data: numbers, strings, None
            and arrays, in lists, tuples and dicts.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> pt.save_checkpoint("run.safetensors", model=model, epoch=3)
        >>> pt.load_checkpoint("run.safetensors", model=model)
        {'epoch': 3}
    """
    _check_call(random)
    route.current.save(path, lambda: _write(path, parts, random))


def _write(path: File, parts: dict[str, Any], random: bool) -> None:
    states = {}
    for name, part in parts.items():
        accessor = _accessor(name, part)
        states[name] = part if accessor is None else accessor.get()
    if random:
        states["random"] = _random_accessor(states.values()).get()
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps({name: encoding.encode(x, name, arrays) for name, x in states.items()})
    metadata = {"polytape.checkpoint": str(VERSION), "parts": text, "parts.crc32": _crc(text)}
    save_safetensors(path, arrays, metadata)


def load_checkpoint(path: File, /, *, random: bool = True, **parts: Any) -> dict[str, Any]:
    """Restore a run that `save_checkpoint` saved. If anything is wrong, nothing changes.

    To make that possible, the old state stays on the device until the new state has been loaded.
    `jit` functions continue with the loaded values, and are not recompiled.

    Args:
        path: The file to read.
        random: Restore the random state too, if the file has one.
        **parts: The objects to restore in place, under the names that they were saved with. Each
            has a `load_state_dict` method, or is a tensor or a NumPy `Generator`.

    Returns:
        The saved parts that were not passed, by name.

    Raises:
        CheckpointError: If the file is damaged, lacks a part or a key, or has a value that does not
            fit.
    """
    _check_call(random)
    accessors = {}
    for name, part in parts.items():
        if (accessor := _accessor(name, part)) is None:
            raise DTypeError(
                f"{name} is a {type(part).__name__}, which cannot be restored in place: "
                "leave it out, and take it from the dict that is returned"
            )
        accessors[name] = accessor
    saved = route.current.load(path, lambda: _read(path))
    before = {name: accessor.get() for name, accessor in accessors.items()}
    if missing := [name for name in accessors if name not in saved]:
        raise CheckpointError(f"{path} lacks {missing}; its parts are {list(saved)}")
    if random and "random" in saved:
        accessors["random"] = _random_accessor(before.values())
        before["random"] = accessors["random"].get()
    touched = []
    try:
        for name, accessor in accessors.items():
            touched.append(name)
            accessor.set(saved[name])
    except BaseException as error:
        for name in touched:
            accessors[name].set(before[name])
        if isinstance(error, PolytapeError | LookupError | TypeError | ValueError):
            raise CheckpointError(f"{path} does not fit {touched[-1]}: {error}") from error
        raise
    return {name: value for name, value in saved.items() if name not in (*accessors, "random")}


def _crc(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _read(path: File) -> dict[str, Any]:
    arrays, metadata = read(path)
    if (version := metadata.get("polytape.checkpoint")) is None:
        raise CheckpointError(f"{path} holds plain tensors, not a checkpoint: use load_safetensors")
    if version != str(VERSION):
        raise CheckpointError(
            f"{path} has format version {version}, but this Polytape reads version {VERSION}: "
            "upgrade Polytape"
        )
    try:
        if _crc(text := metadata.get("parts", "")) != metadata.get("parts.crc32"):
            raise CheckpointError("its list of parts has changed since it was saved")
        return {name: encoding.decode(data, arrays) for name, data in json.loads(text).items()}
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
