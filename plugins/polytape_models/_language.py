"""What the language models share: causal attention, with or without a key-value cache."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape_models._folder import Source


def count_of(given: Any, what: str, least: int = 1) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise pt.DTypeError(f"{what} must be an integer, not {given!r}") from None
    if number < least:
        raise pt.ArgumentError(f"{what} must be at least {least}, and is {number}")
    return number


class Cache(nn.Module):
    """Each layer's keys and values, for the `position` tokens so far. All of it is state."""

    position: pt.Tensor

    def __init__(self, model: LanguageModel, capacity: int, batch: int = 1) -> None:
        self.capacity = count_of(capacity, "Cache: capacity")
        self.batch = count_of(batch, "Cache: batch")
        model._check_length(capacity, "a cache")
        layers, heads, depth = model._cache_shape
        self._shape, self._dtype = model._cache_shape, model.dtype
        empty = np.zeros((batch, heads, capacity, depth), model.dtype)
        for name in (f"{kind}_{layer}" for layer in range(layers) for kind in ("keys", "values")):
            self.register_buffer(name, pt.asarray(empty, device=model.device))
        self.register_buffer("position", pt.asarray(0, device=model.device))
        for name, tensor in self.named_buffers():
            tensor.name = f"cache.{name}"

    def _written(self, name: str, positions: pt.Tensor, new: pt.Tensor) -> pt.Tensor:
        stored: pt.Tensor = getattr(self, name)
        # A write past the end raises at the next read. As unsigned, a negative position does too.
        stored[:, :, positions.astype(pt.uint32)] = new.detach()
        return stored


@dataclass(frozen=True)
class Step:
    """One call's tokens: their positions, and which keys each of them sees."""

    positions: pt.Tensor
    cache: Cache | None
    mask: pt.Tensor | None

    def attend(
        self, layer: int, q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, scale: float | None = None
    ) -> pt.Tensor:
        """From (batch, heads, tokens, depth) to (batch, tokens, heads * depth)."""
        if self.cache is not None:
            k = self.cache._written(f"keys_{layer}", self.positions, k)
            v = self.cache._written(f"values_{layer}", self.positions, v)
        y = F.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, scale=scale, enable_gqa=True
        )
        return pt.moveaxis(y, 1, 2).reshape(q.shape[0], q.shape[2], -1)


def split_heads(x: pt.Tensor, depth: int) -> pt.Tensor:
    return pt.moveaxis(x.reshape(*x.shape[:2], -1, depth), 2, 1)


class LanguageModel(nn.Module):
    """Gives the logits of the next token, for each of (batch, length) or (length,) tokens.

    With a cache, the tokens follow those that it holds, and are added to it. `only` is an
    index into the length, which spares computing the other logits.
    """

    vocabulary: int
    context: int
    stop_tokens: tuple[int, ...] = ()
    generation_config: Mapping[str, Any] = MappingProxyType({})
    lm_head: nn.Linear | None
    _source: Source | None = None  # Where its tokenizer is.
    _cache_shape: tuple[int, int, int]  # Layers, heads and depth.
    _window: int | None = None

    @property
    def _embedding(self) -> nn.Embedding:
        raise NotImplementedError

    def _decode(self, tokens: pt.Tensor, step: Step) -> pt.Tensor:
        raise NotImplementedError

    @property
    def device(self) -> pt.Engine:
        """The engine that holds the weights."""
        return self._embedding.weight.device

    @property
    def dtype(self) -> np.dtype:
        """What it computes in, and its cache holds."""
        return self._embedding.weight.dtype

    def forward(self, tokens: Any, cache: Cache | None = None, *, only: Any = None) -> pt.Tensor:
        """Logits of the tokens' shape, with one more axis for the vocabulary."""
        given = tokens if isinstance(tokens, pt.Tensor) else self._on_host(tokens)
        if given.ndim not in (1, 2) or not given.size:
            raise pt.ShapeError(f"tokens are (batch, length) or (length,), not {given.shape}")
        rows = pt.asarray(given, device=self.device).reshape(-1, given.shape[-1])
        hidden = self._hidden(rows, cache).reshape(*given.shape, -1)
        head = self._embedding if self.lm_head is None else self.lm_head
        return F.linear(hidden if only is None else hidden[..., only, :], head.weight)

    def _on_host(self, tokens: Sequence[Any] | np.ndarray) -> np.ndarray:
        try:
            array = np.asarray(tokens)
        except ValueError:
            raise pt.ShapeError("the rows of tokens must be of one length") from None
        if array.size and array.dtype.kind not in "ui":
            raise pt.DTypeError(f"tokens are integers from a Tokenizer, not {tokens!r:.40}")
        if array.size and (wrong := array[(array < 0) | (array >= self.vocabulary)]).size:
            raise pt.IndexingError(
                f"the token {wrong[0]} is not among this model's {self.vocabulary}: "
                "is the tokenizer its own?"
            )
        return array.astype(np.int32)

    def _check_length(self, length: int, what: str) -> None:
        if length > self.context:
            raise pt.ShapeError(
                f"{what} of {length} tokens is beyond this model's context of {self.context}"
            )

    def _hidden(self, tokens: pt.Tensor, cache: Cache | None) -> pt.Tensor:
        batch, length = tokens.shape
        self._check_length(length, "an input")
        positions = slots = pt.arange(length, device=self.device)
        if cache is not None:
            if (cache._shape, cache.batch) != (self._cache_shape, batch) or length > cache.capacity:
                raise pt.ShapeError(
                    f"the cache is another model's, or has no room for tokens of {tokens.shape}: "
                    f"it holds ({cache.batch}, {cache.capacity})"
                )
            positions = positions + cache.position
            slots = pt.arange(cache.capacity, device=self.device)
        mask = None
        if cache is not None or length > (self._window or length):
            age = positions[:, None] - slots
            mask = age >= 0 if self._window is None else (age >= 0) & (age < self._window)
        hidden = self._decode(tokens, Step(positions, cache, mask))
        if cache is not None:
            cache.position.assign(cache.position + length)
        return hidden
