"""Generating tokens: the prompt in chunks, and then one replay of the model for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._chat import ChatPrompt
from polytape_models._folder import ModelError
from polytape_models._generation_config import DEFAULT_TOKENS, GenerationRules
from polytape_models._language import Cache, LanguageModel, count_of
from polytape_models._sampling import NO_TOKEN, adjusted, choose
from polytape_models._tokenizer import Tokenizer

_CHUNKS = 16, 64, 256  # A prompt is padded to one of these lengths, or cut into the last.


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
        self._ended: str | None = None
        self._tokenizer: Tokenizer | None = None

    @property
    def ended(self) -> str | None:
        """Why the latest text ended: "max-tokens", "stop-token", "stop-string" or "context"."""
        return self._ended

    @property
    def logits(self) -> pt.Tensor:
        """The model's for the latest token, in float32, before any bias or penalty."""
        if self._cache is None:
            raise pt.ArgumentError("there are no logits before the first call of generate")
        return self._logits.detach()

    def generate(
        self,
        prompt: Sequence[int] | np.ndarray,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | int | None = None,
        **settings: Any,
    ) -> Iterator[int]:
        """Compiles and reads the prompt at once. Each new token is computed as it is asked for.

        They end after `max_tokens`, when the context is full, or before one of `stop`, by default
        the `stop_tokens` of the model and of a chat's prompt. What is left out follows the model's
        `generation_config`, whose other entries the `settings` replace. With no `seed`, one is
        drawn from the engine's random numbers.
        """
        model = self._model
        tokens = model._on_host(prompt)
        if tokens.ndim != 1 or not tokens.size:
            raise pt.ShapeError(f"a prompt is a list of one token or more, not {tokens.shape}")
        model._check_length(len(tokens), "a prompt")
        named = {
            "max_new_tokens": None if max_tokens is None else count_of(max_tokens, "max_tokens", 0),
            "temperature": temperature,
            "top_k": None if top_k is None else count_of(top_k, "top_k"),
            "top_p": top_p,
        }
        settings |= {key: value for key, value in named.items() if value is not None}
        rules = GenerationRules(model, settings, len(tokens), self._stop_tokens(prompt, stop))
        if rules.stop_strings and self._tokenizer is None:
            if model._source is None:
                raise pt.ArgumentError("stop_strings need the tokenizer of a model that load gave")
            self._tokenizer = Tokenizer(model._source)
        # The last token is never fed back, and so needs no place in the context.
        count = min(rules.max_tokens, model.context - len(tokens) + 1)
        # A model's own limit is often its whole context, for which the cache grows only on demand.
        expected = min(count, DEFAULT_TOKENS) if max_tokens is None else count
        start = None if seed is None else np.random.SeedSequence(count_of(seed, "seed", 0))
        self._text = text = object()
        self._ended = None
        with model.device.activate(), pt.no_grad():
            self._make_room(len(tokens) + max(expected - 1, 0))
            if start is not None:
                self._seed.assign(start.generate_state(1)[0])
            elif rules.sampling:
                self._seed.assign(pt.random.integers((), 0, 2**32, dtype=pt.uint32))
            self._read(tokens)
            self._choose.program(rules.adjustments(tokens.tolist()), *rules.sampling)
            if count > 1:
                self._feed.program()
        return self._tokens(text, tokens.tolist(), count, rules)

    def _stop_tokens(self, prompt: object, stop: Iterable[int] | int | None) -> Sequence[int]:
        if stop is not None:
            return self._model._on_host([*stop] if np.iterable(stop) else [stop]).tolist()
        of_chat = prompt.stop_tokens if isinstance(prompt, ChatPrompt) else ()
        return (*self._model.stop_tokens, *of_chat)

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
        for start in range(0, len(prompt), size):
            # The last chunk repeats some tokens where its padding would pass the cache's end.
            first = min(start, self._cache.capacity - size)
            chunk = prompt[first : first + size]
            self._cache.position.assign(first)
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

    def _pick(self, adjustments: pt.Tensor | None, *options: pt.Tensor) -> None:
        logits = self._logits if adjustments is None else adjusted(self._logits, adjustments)
        self._token.assign(choose(logits, self._seed, *options))

    def _tokens(
        self, text: object, tokens: list[int], count: int, rules: GenerationRules
    ) -> Iterator[int]:
        ended = "max-tokens" if count == rules.max_tokens else "context"
        for number in range(count):
            if text is not self._text:
                raise pt.ArgumentError(
                    "this Generator has begun another text: use one for each text in progress"
                )
            token = self._next(tokens, rules, is_first=not number)
            if token in rules.stop_tokens:
                ended = "stop-token"
                break
            tokens.append(token)
            yield token
            if self._tokenizer and rules.ends_with_stop_string(tokens, self._tokenizer):
                ended = "stop-string"
                break
        if text is self._text:
            self._ended = ended

    def _next(self, tokens: list[int], rules: GenerationRules, *, is_first: bool) -> int:
        assert self._cache is not None
        with self._model.device.activate(), pt.no_grad():
            if len(tokens) > self._cache.capacity:
                self._make_room(len(tokens))
                self._read(np.array(tokens, np.int32))
            elif not is_first:
                self._feed()
            self._choose(rules.adjustments(tokens), *rules.sampling)
            token: int = self._token.item()
        if token != NO_TOKEN:
            return token
        if np.isfinite(self._logits.numpy()).all():
            raise ModelError("the generation settings rule out every token: ban fewer of them")
        raise ModelError(
            f"the model's logits are not finite: its weights are damaged, or it overflows "
            f"in {self._model.dtype}"
        )
