"""Checkpoints: all that a run needs to go on, in one safetensors file."""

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


class _Holder(NamedTuple):
    """The way to and from the state of something that is restored in place."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _holder(name: str, part: Any) -> _Holder | None:
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return _Holder(part.state_dict, part.load_state_dict)
    if isinstance(part, Tensor):
        return _Holder(part.detach, lambda value: assign_all({name: (part, value)}))
    if isinstance(part, np.random.Generator):
        bits = part.bit_generator
        return _Holder(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def _random(states: Iterable[Any]) -> _Holder:
    """The random state of the engine that the parts are on, or else of the current one."""
    tensors = [tensor for state in states for tensor in take_apart(state)[0]]
    engine: Engine | None = tensors[0].device if tensors else None
    return _Holder(lambda: get_rng_state(engine), lambda state: set_rng_state(state, engine))


def _check_call(random: bool) -> None:
    if not isinstance(random, bool):
        raise DTypeError(
            "random= says whether to include the random state: name that part otherwise"
        )
    if context.recording.get() is not None:
        raise RecordingError("a checkpoint is saved and loaded outside a jit function")


def save_checkpoint(path: File, /, *, random: bool = True, **parts: Any) -> None:
    """Save the parts and the random state. If that fails, a file that was there stays whole.

    A part is anything with a `state_dict`, a NumPy generator, a tensor, or plain data.
    """
    _check_call(random)
    route.current.save(path, lambda: _write(path, parts, random))


def _write(path: File, parts: dict[str, Any], random: bool) -> None:
    states = {n: h.get() if (h := _holder(n, part)) else part for n, part in parts.items()}
    if random:
        states["random"] = _random(states.values()).get()
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps({name: encoding.encode(x, name, arrays) for name, x in states.items()})
    metadata = {"polytape.checkpoint": str(VERSION), "parts": text, "parts.crc32": _crc(text)}
    save_safetensors(path, arrays, metadata)


def load_checkpoint(path: File, /, *, random: bool = True, **parts: Any) -> dict[str, Any]:
    """Restore the parts and the random state: all or, if anything is wrong, none.

    Returns what else the file holds, by name.
    """
    _check_call(random)
    holders = {}
    for name, part in parts.items():
        if (holder := _holder(name, part)) is None:
            raise DTypeError(
                f"{name} is a {type(part).__name__}, which cannot be restored in place: "
                "leave it out, and take it from the dict that is returned"
            )
        holders[name] = holder
    saved = route.current.load(path, lambda: _read(path))
    before = {name: holder.get() for name, holder in holders.items()}
    if missing := [name for name in holders if name not in saved]:
        raise CheckpointError(f"{path} lacks {missing}; its parts are {list(saved)}")
    if random and "random" in saved:
        holders["random"] = _random(before.values())
        before["random"] = holders["random"].get()
    touched = []
    try:
        for name, holder in holders.items():
            touched.append(name)
            holder.set(saved[name])
    except BaseException as error:
        for name in touched:
            holders[name].set(before[name])
        if isinstance(error, PolytapeError | LookupError | TypeError | ValueError):
            raise CheckpointError(f"{path} does not fit {touched[-1]}: {error}") from error
        raise
    return {name: value for name, value in saved.items() if name not in (*holders, "random")}


def _crc(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _read(path: File) -> dict[str, Any]:
    arrays, metadata = read(path)
    if (version := metadata.get("polytape.checkpoint")) is None:
        raise CheckpointError(f"{path} holds tensors and no checkpoint: use load_safetensors")
    if version != str(VERSION):
        raise CheckpointError(
            f"{path} has the format version {version}, and this Polytape reads {VERSION}: upgrade"
        )
    try:
        if _crc(text := metadata.get("parts", "")) != metadata.get("parts.crc32"):
            raise CheckpointError("its list of parts has changed since it was saved")
        return {name: encoding.decode(data, arrays) for name, data in json.loads(text).items()}
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
