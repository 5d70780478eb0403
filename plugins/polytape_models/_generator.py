"""Generating tokens: the prompt in chunks, and then one replay of the model for each."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._folder import ModelError
from polytape_models._language import Cache, LanguageModel, count_of
from polytape_models._sampling import NO_TOKEN, choose

_CHUNKS = 16, 64, 256  # A prompt is padded to one of these lengths, or cut into the last.
_COLDEST = 1e-20  # A GPU may take a far smaller temperature for zero, and divide by it.


class Generator:
    """Keeps a model's cache and compiled steps from prompt to prompt, for one text at a time.

    The cache starts with room for `capacity` tokens. A text that needs more doubles it, for which
    the steps are compiled again. `tune` is as for `jit`.
    """

    def __init__(self, model: LanguageModel, *, capacity: int = 256, tune: Any = None) -> None:
        if not isinstance(model, LanguageModel):
            raise pt.DTypeError(f"a {type(model).__name__} is no language model")
        self._model, self._capacity = model, count_of(capacity, "Generator: capacity")
        self._cache: Cache | None = None
        self._feed = pt.jit(self._advance, tune=tune)
        self._choose = pt.jit(self._pick, tune=tune)
        self._text = object()

    @property
    def logits(self) -> pt.Tensor:
        """Those that the latest token was chosen from, in float32."""
        if self._cache is None:
            raise pt.ArgumentError("there are no logits before the first call of generate")
        return self._logits.detach()

    def generate(
        self,
        prompt: Sequence[int] | np.ndarray,
        max_tokens: int = 128,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | int | None = None,
    ) -> Iterator[int]:
        """Compiles and reads the prompt at once. Each new token is computed as it is asked for.

        They end after `max_tokens`, when the context is full, or before one of `stop`, by default
        the model's `stop_tokens`. With no `seed`, one is drawn from the engine's random numbers.
        """
        model = self._model
        tokens = model._on_host(prompt)
        if tokens.ndim != 1 or not tokens.size:
            raise pt.ShapeError(f"a prompt is a list of one token or more, not {tokens.shape}")
        model._check_length(len(tokens), "a prompt")
        # The last token is never fed back, and so needs no place in the context.
        count = min(count_of(max_tokens, "max_tokens", 0), model.context - len(tokens) + 1)
        options = _options(temperature, top_k, top_p, model.vocabulary)
        listed = [*stop] if np.iterable(stop) else [stop]
        ends = frozenset(model.stop_tokens if stop is None else model._on_host(listed).tolist())
        start = None if seed is None else np.random.SeedSequence(count_of(seed, "seed", 0))
        self._text = text = object()
        with model.device.activate(), pt.no_grad():
            self._make_room(len(tokens) + max(count - 1, 0))
            if start is not None:
                self._seed.assign(start.generate_state(1)[0])
            elif options:
                self._seed.assign(pt.random.integers((), 0, 2**32, dtype=pt.uint32))
            self._read(tokens)
            self._choose.program(*options)
            if count > 1:
                self._feed.program()
        return self._tokens(text, count, options, ends)

    def _make_room(self, length: int) -> None:
        model, old = self._model, self._cache
        fits = old is not None and (old.position.device, old._dtype) == (model.device, model.dtype)
        if old is not None and fits and length <= old.capacity:
            return
        while self._capacity < length:
            self._capacity *= 2
        self._cache = old = None
        self._feed.clear_cache()
        if not fits:
            self._choose.clear_cache()
            self._logits = pt.asarray(np.zeros(model.vocabulary, np.float32))
            self._token, self._seed = pt.asarray([0]), pt.asarray(np.uint32(0))
        self._cache = Cache(model, min(self._capacity, model.context))

    def _read(self, prompt: np.ndarray) -> None:
        """What pads a chunk lands beyond the position, where nothing looks."""
        assert self._cache is not None
        size = next((size for size in _CHUNKS if size >= len(prompt)), _CHUNKS[-1])
        size = min(size, self._cache.capacity)
        self._cache.position.assign(0)
        for first in range(0, len(prompt), size):
            chunk = prompt[first : first + size]
            self._feed(np.pad(chunk, (0, size - len(chunk))), np.int32(len(chunk)))

    def _advance(self, chunk: pt.Tensor | None = None, count: pt.Tensor | None = None) -> None:
        """Over `count` tokens of a chunk, or over the token that was chosen last."""
        model, cache = self._model, self._cache
        assert cache is not None
        if chunk is None or count is None:
            self._logits.assign(model(self._token, cache))
        else:
            end = cache.position + count
            self._logits.assign(model(chunk, cache, only=count - 1))
            cache.position.assign(end)

    def _pick(self, *options: pt.Tensor) -> None:
        self._token.assign(choose(self._logits, self._seed, *options))

    def _tokens(
        self, text: object, count: int, options: Sequence[Any], stop: Collection[int]
    ) -> Iterator[int]:
        for number in range(count):
            if text is not self._text:
                raise pt.ArgumentError(
                    "this Generator has begun another text: use one for each text in progress"
                )
            with self._model.device.activate(), pt.no_grad():
                if number:
                    self._feed()
                self._choose(*options)
                token = self._token.item()
            if token == NO_TOKEN:
                raise ModelError(
                    f"the model's logits are not finite: its weights are damaged, or it overflows "
                    f"in {self._model.dtype}"
                )
            if token in stop:
                return
            yield token


def _options(temperature: float, top_k: int | None, top_p: float, vocabulary: int) -> list[Any]:
    """The run-time inputs of `choose`. Those that are left out cost nothing."""
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise pt.ArgumentError(f"the temperature is a number from 0 up, not {temperature!r}")
    if not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
        raise pt.ArgumentError(f"top_p is above 0 and at most 1, not {top_p!r}")
    kept = vocabulary if top_k is None else min(count_of(top_k, "top_k"), vocabulary)
    if not temperature:
        return []
    cuts = [np.int32(kept), float(top_p)] if kept < vocabulary or top_p < 1 else []
    return [min(max(float(temperature), _COLDEST), 1 / _COLDEST), *cuts]
