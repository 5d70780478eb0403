"""A worker process that calls one function repeatedly, and the proxy that talks to it by pipes."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import IO, Any

import polytape as pt
from polytape.plugin import import_extra
from polytape_pipeline._errors import PipelineError

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Worker:
    """A callable proxy for a function in a worker process.

    If the process dies, one call fails and a new process is started. The process is not forked,
    because drivers do not survive a fork, and it does not import the main script.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._function = _dumps(function)
        except (pickle.PicklingError, TypeError) as error:
            raise pt.ArgumentError(
                f"the function cannot be sent to a process ({error}): use the executor 'thread'"
            ) from None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_new = self._is_closed = False
        self._start()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self._is_closed:
            raise PipelineError("the step's worker process has been stopped")
        process, message = self._process or self._start(), _dumps((arguments, named))
        assert process.stdin is not None and process.stdout is not None
        try:
            if self._is_new:
                self._is_new = False
                _send(process.stdin, self._function)
            _send(process.stdin, message)
            reply = _receive(process.stdout)
        except (OSError, EOFError):
            code = self._reap()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise PipelineError(f"the step's worker process {process.pid} {how}") from None
        result, error, where = pickle.loads(reply)
        if error is not None:
            error.add_note(f"In the worker process:\n{where}")
            raise error
        return result

    def kill(self) -> None:
        """Kill the process from any thread. A call in progress fails."""
        self._is_closed = True
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        if self._process is not None:
            self._reap()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._is_new = True
        return self._process

    def _reap(self) -> int:
        """Close the pipes, which makes the process exit, and return its exit status."""
        process, self._process = self._process, None
        assert process is not None and process.stdin is not None and process.stdout is not None
        for pipe in (process.stdin, process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()
        try:
            return process.wait(2)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Keep what the function prints out of the reply pipe.
    with contextlib.suppress(EOFError, BrokenPipeError):
        pickled, function = _receive(requests), None
        while True:
            message = _receive(requests)
            try:
                function = function or pickle.loads(pickled)
                arguments, named = pickle.loads(message)
                reply = _dumps((function(*arguments, **named), None, ""))
            except Exception as error:
                reply = _dumps((None, _sendable(error), traceback.format_exc()))
            sys.stdout.flush()
            _send(replies, reply)


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(_dumps(error))
    except Exception:
        return PipelineError(f"{type(error).__name__}: {error}")


def _dumps(message: Any) -> bytes:
    return import_extra("cloudpickle", "pipeline").dumps(message)


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    head = pipe.read(8)
    size = int.from_bytes(head, "little")
    message = pipe.read(size)
    if len(head) < 8 or len(message) < size:
        raise EOFError
    return message
