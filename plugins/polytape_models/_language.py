"""The base class of the language models, with causal attention and the KV cache."""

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


def check_count(given: Any, what: str, minimum: int = 1) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise pt.DTypeError(f"{what} must be an integer, not {given!r}") from None
    if number < minimum:
        raise pt.ArgumentError(f"{what} must be at least {minimum}, not {number}")
    return number


class Cache(nn.Module):
    """A KV cache: every layer's keys and values for the tokens so far.

    The keys, the values and the position are all device state, so a decode step compiles once for
    every position and can be saved as a tape. Because only the device knows the position, a
    negative one, or a token beyond the capacity, raises `IndexingError` at the next read.

    Args:
        model: The model that will use the cache.
        capacity: The maximum number of tokens, up to the model's context.
        batch: The number of sequences.

    Attributes:
        position: The number of tokens in the cache, as a tensor. Assign 0 to start a new sequence.

    Example:
        >>> import polytape_models as models
        >>> model = models.GPT2(models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> cache = models.Cache(model, capacity=32)
        >>> model([1, 2, 3], cache).shape  # prefill
        (3, 50)
        >>> model([4], cache).shape  # decode
        (1, 50)
        >>> cache.position.item()
        4
    """

    position: pt.Tensor

    def __init__(self, model: LanguageModel, capacity: int, batch: int = 1) -> None:
        self.capacity = check_count(capacity, "Cache: capacity")
        self.batch = check_count(batch, "Cache: batch")
        model._check_length(capacity, "a cache")
        layers, heads, head_size = model._kv_shape
        self._shape, self._dtype = model._kv_shape, model.dtype
        empty = np.zeros((batch, heads, capacity, head_size), model.dtype)
        for name in (f"{kind}_{layer}" for layer in range(layers) for kind in ("keys", "values")):
            self.register_buffer(name, pt.asarray(empty, device=model.device))
        self.register_buffer("position", pt.asarray(0, device=model.device))
        for name, tensor in self.named_buffers():
            tensor.name = f"cache.{name}"

    def _update(self, name: str, positions: pt.Tensor, new: pt.Tensor) -> pt.Tensor:
        stored: pt.Tensor = getattr(self, name)
        # A write past the end raises at the next read. The cast makes a negative position raise
        # too.
        stored[:, :, positions.astype(pt.uint32)] = new.detach()
        return stored


class CacheArguments:
    """A `Cache` whose tensors are arguments of a `jit` function, so its capacity can be dynamic."""

    _update = Cache._update

    def __init__(
        self, model: LanguageModel, position: pt.Tensor, buffers: Mapping[str, pt.Tensor]
    ) -> None:
        self.position, self._shape = position, model._kv_shape
        self.batch, _, self.capacity, _ = next(iter(buffers.values())).shape
        for name, tensor in buffers.items():
            setattr(self, name, tensor)


@dataclass(frozen=True)
class AttentionContext:
    """What the attention layers of one forward pass share: positions, KV cache and mask."""

    positions: pt.Tensor
    cache: Cache | None
    mask: pt.Tensor | None

    def attend(
        self, layer: int, q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, scale: float | None = None
    ) -> pt.Tensor:
        """Attend over (batch, heads, tokens, head size), and return (batch, tokens, features)."""
        if self.cache is not None:
            k = self.cache._update(f"keys_{layer}", self.positions, k)
            v = self.cache._update(f"values_{layer}", self.positions, v)
        y = F.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, scale=scale, enable_gqa=True
        )
        return pt.moveaxis(y, 1, 2).reshape(q.shape[0], q.shape[2], -1)


def split_heads(x: pt.Tensor, head_size: int) -> pt.Tensor:
    return pt.moveaxis(x.reshape(*x.shape[:2], -1, head_size), 2, 1)


class LanguageModel(nn.Module):
    """The base class of `GPT2` and `Llama`: a decoder-only transformer.

    It has no dropout and no padding mask.

    Attributes:
        vocabulary: The number of distinct tokens.
        context: The maximum sequence length.
        stop_tokens: The tokens that end a generation, from the `eos_token_id` in the model's files.
        generation_config: The settings that `load` read from generation_config.json, or else from
            config.json. `Generator.generate` lists them.
        lm_head: The output projection, or None if it is tied to the token embedding.
    """

    vocabulary: int
    context: int
    stop_tokens: tuple[int, ...] = ()
    generation_config: Mapping[str, Any] = MappingProxyType({})
    lm_head: nn.Linear | None
    _source: Source | None = None  # Where to load the tokenizer from.
    _kv_shape: tuple[int, int, int]  # Layers, KV heads and head size.
    _window: int | None = None

    @property
    def _embedding(self) -> nn.Embedding:
        raise NotImplementedError

    def _run_layers(self, tokens: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        raise NotImplementedError

    @property
    def device(self) -> pt.Engine:
        """The engine that holds the weights."""
        return self._embedding.weight.device

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation and of the KV cache."""
        return self._embedding.weight.dtype

    def forward(self, tokens: Any, cache: Cache | None = None, *, only: Any = None) -> pt.Tensor:
        """Return the next-token logits: the tokens' shape, with a last axis for the vocabulary.

        Args:
            tokens: Integers of shape `(batch, length)` or `(length,)`.
            cache: A KV cache. The tokens follow those that it holds, and are appended to it.
            only: An index along the length. Only the logits at that index are computed.
        """
        given = tokens if isinstance(tokens, pt.Tensor) else self._check_tokens(tokens)
        if given.ndim not in (1, 2) or not given.size:
            raise pt.ShapeError(f"tokens must be (batch, length) or (length,), not {given.shape}")
        rows = pt.asarray(given, device=self.device).reshape(-1, given.shape[-1])
        hidden = self._hidden_states(rows, cache).reshape(*given.shape, -1)
        head = self._embedding if self.lm_head is None else self.lm_head
        return F.linear(hidden if only is None else hidden[..., only, :], head.weight)

    def _check_tokens(self, tokens: Sequence[Any] | np.ndarray) -> np.ndarray:
        try:
            array = np.asarray(tokens)
        except ValueError:
            raise pt.ShapeError("the rows of tokens must have the same length") from None
        if array.size and array.dtype.kind not in "ui":
            raise pt.DTypeError(f"tokens must be integers from a Tokenizer, not {tokens!r:.40}")
        invalid = array[(array < 0) | (array >= self.vocabulary)] if array.size else array
        if invalid.size:
            raise pt.IndexingError(
                f"the token {invalid[0]} is outside this model's vocabulary of {self.vocabulary}. "
                "Check that the tokenizer belongs to this model"
            )
        return array.astype(np.int32)

    def _check_length(self, length: int, what: str) -> None:
        if length > self.context:
            raise pt.ShapeError(
                f"{what} of {length} tokens exceeds this model's context of {self.context}"
            )

    def _hidden_states(self, tokens: pt.Tensor, cache: Cache | None) -> pt.Tensor:
        batch, length = tokens.shape
        self._check_length(length, "an input")
        positions = slots = pt.arange(length, device=self.device)
        if cache is not None:
            if (cache._shape, cache.batch) != (self._kv_shape, batch) or length > cache.capacity:
                raise pt.ShapeError(
                    "the cache belongs to another model, or does not fit tokens of shape "
                    f"{tokens.shape}: it holds ({cache.batch}, {cache.capacity})"
                )
            positions = positions + cache.position
            slots = pt.arange(cache.capacity, device=self.device)
        mask = None
        if cache is not None or length > (self._window or length):
            distance = positions[:, None] - slots
            mask = (
                distance >= 0
                if self._window is None
                else (distance >= 0) & (distance < self._window)
            )
        hidden = self._run_layers(tokens, AttentionContext(positions, cache, mask))
        if cache is not None:
            cache.position.assign(cache.position + length)
        return hidden
