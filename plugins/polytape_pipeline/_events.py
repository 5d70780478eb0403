"""Events, and their synchronous dispatch to listeners."""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polytape as pt
from polytape_pipeline._errors import check_choice, check_names
from polytape_pipeline._threads import in_callback

log = logging.getLogger("polytape")

KINDS = (
    *(f"pipeline_{word}" for word in ("start", "stop", "error")),
    *(f"{of}_{word}" for of in ("stage", "operation") for word in ("start", "complete", "error")),
    *(f"stream_{word}" for word in ("start", "stop", "error")),
    *("run_complete", "tensor_update", "parameter_change", "benchmark", "frame_dropped", "stall"),
)
ASSET_KINDS = ("loaded", "failed", "released", "evicted")
_ERRORS = ("pipeline_error", "stage_error", "stream_error", "failed")


@dataclass(frozen=True)
class Event:
    """Something that happened in a pipeline or an asset manager.

    `Pipeline.on` lists the kinds and their details. Fields that do not apply are None.

    Attributes:
        kind: The kind of event, such as `"frame_dropped"`.
        time: When it happened, as returned by `time.time()`.
        pipeline: The pipeline's id.
        stage: The stage's id.
        operation: The step's name.
        stream: The stream's id.
        asset: The asset's name.
        error: The exception, for an error event.
        details: More data, which depends on the kind.
    """

    kind: str
    time: float
    pipeline: str | None = None
    stage: str | None = None
    operation: str | None = None
    stream: str | None = None
    asset: str | None = None
    error: BaseException | None = None
    details: Mapping[str, Any] = field(default_factory=dict)


Listener = Callable[[Event], object]


class Events:
    """Calls listeners synchronously, on the thread that emits the event."""

    def __init__(self, pipeline: str | None, kinds: Sequence[str] = KINDS) -> None:
        self._pipeline, self._kinds, self._lock = pipeline, kinds, threading.Lock()
        self._groups = {"*": kinds, "error": [kind for kind in _ERRORS if kind in kinds]}
        self._listeners: dict[tuple[bool, object], tuple[set[str], Listener]] = {}
        self.listeners_by_kind: dict[str, list[Listener]] = {}
        self._handled: set[str] = set()

    def on(
        self, kinds: str | Sequence[str], listener: Listener, *, handles: bool = True
    ) -> Callable[[], None]:
        """Subscribe a listener. Errors are logged unless some listener `handles` them."""
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise pt.DTypeError(
                f"a listener must be a synchronous function of an event, not {listener!r:.60}"
            )
        known, token = [*self._groups, *self._kinds], (handles, object())
        names = [
            check_choice(name, known, "a kind of event") for name in check_names(kinds, "a kind")
        ]
        self._set_listener(token, ({k for x in names for k in self._groups.get(x, [x])}, listener))
        return lambda: self._set_listener(token, None)

    def emit(
        self,
        kind: str,
        *,
        stage: str | None = None,
        operation: str | None = None,
        stream: str | None = None,
        asset: str | None = None,
        error: BaseException | None = None,
        raised: bool = False,
        **details: Any,
    ) -> None:
        """Call the listeners. An error that is also `raised` to the caller is not logged."""
        if kind in _ERRORS and not raised and kind not in self._handled:
            what = f"{kind} in {self._pipeline!r}" if asset is None else "skipping an asset"
            log.error("%s: %s", what, error, exc_info=error if asset is None else None)
        if listeners := self.listeners_by_kind.get(kind):
            now = time.time()
            event = Event(
                kind, now, self._pipeline, stage, operation, stream, asset, error, details
            )
            for listener in listeners:
                self._call(listener, event)

    def _call(self, listener: Listener, event: Event) -> None:
        try:
            with in_callback:
                listener(event)
        except (Exception, SystemExit) as error:
            error.add_note(f"In a listener for {event.kind}.")
            if self._pipeline is None or event.kind == "pipeline_error":
                log.exception("a listener for %s failed", event.kind)
            else:
                self.emit("pipeline_error", error=error, listener=listener)

    def _set_listener(
        self, token: tuple[bool, object], entry: tuple[set[str], Listener] | None
    ) -> None:
        with self._lock:
            self._listeners.pop(token, None)
            if entry is not None:
                self._listeners[token] = entry
            listeners_by_kind: dict[str, list[Listener]] = {}
            handled = set()
            for (handles, _), (kinds, listener) in self._listeners.items():
                for kind in kinds:
                    listeners_by_kind.setdefault(kind, []).append(listener)
                handled |= kinds if handles else set()
            self.listeners_by_kind, self._handled = listeners_by_kind, handled
