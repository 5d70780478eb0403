"""Text generation: chunked prefill of the prompt, then one decode step for each token."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._chat import ChatPrompt
from polytape_models._folder import ModelError
from polytape_models._generation_config import DEFAULT_TOKENS, GenerationRules
from polytape_models._language import Cache, CacheArguments, LanguageModel, check_count
from polytape_models._sampling import NO_TOKEN, apply_adjustments, sample_token
from polytape_models._tokenizer import Tokenizer

# A prompt is padded to one of these lengths, or split into chunks of the last.
_PREFILL_SIZES = 16, 64, 256


class Generator:
    """Generates tokens from a language model, reusing its KV cache and compiled steps.

    A generator works on one sequence at a time, and prefills every prompt from its start. The
    cache, the logits and the sampling stay on the device, so the host reads one integer for each
    token. These are all the programs that it compiles:

    - One decode step, which serves every position and reads only the filled part of the cache.
    - Prefill steps for 16, 64 and 256 tokens. A longer prompt is processed in chunks of 256.
    - Sampling steps for greedy, plain, top-k/top-p and min-p sampling, each with or without biases
      and penalties. The sampling options are run-time values. Biases and penalties are uploaded for
      each token that needs them.

    Args:
        model: The language model.
        capacity: The initial size of the KV cache, in tokens. It doubles until the prompt and
            `max_tokens` fit, or, if the length limit comes from the model's settings, as the text
            grows. The steps are compiled for the first capacity, and once more for all others.
        tune: The autotuning mode, as for `jit`.

    Example:
        >>> import polytape_models as models
        >>> config = models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        >>> generator = models.Generator(models.GPT2(config))
        >>> len(list(generator.generate([1, 2, 3], max_tokens=5, temperature=0)))
        5
        >>> generator.ended
        'max-tokens'
    """

    def __init__(self, model: LanguageModel, *, capacity: int = 256, tune: Any = None) -> None:
        if not isinstance(model, LanguageModel):
            raise pt.DTypeError(f"Generator needs a LanguageModel, not a {type(model).__name__}")
        self._model, self._capacity = model, check_count(capacity, "Generator: capacity")
        self._cache: Cache | None = None
        self._forward = pt.jit(self._forward_step, tune=tune)
        dynamic = {"buffers": {2: pt.Dim("capacity", min=1)}}
        self._forward_any = pt.jit(self._forward_step_with, dynamic=dynamic, tune=tune)
        self._grown: tuple[pt.Tensor, dict[str, pt.Tensor]] | None = None
        self._sample = pt.jit(self._sample_step, tune=tune)
        self._generation = object()
        self._ended: str | None = None
        self._tokenizer: Tokenizer | None = None

    @property
    def ended(self) -> str | None:
        """Why the last generation ended: "max-tokens", "stop-token", "stop-string" or "context".

        It is None until the generation has ended.
        """
        return self._ended

    @property
    def logits(self) -> pt.Tensor:
        """The model's float32 logits for the latest token, before any bias or penalty."""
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
        """Prefill a prompt now, and return an iterator that decodes one token at a time.

        Generation ends after `max_tokens`, when the context is full, at a stop token or at a stop
        string. A stop token is not yielded, but the token that completes a stop string is.

        Options that you omit come from the model's `generation_config`. Its settings mean what they
        do in transformers:

        - Sampling: `do_sample`, `temperature`, `top_k`, `top_p` and `min_p`.
        - Length: `max_new_tokens`, `max_length`, `min_new_tokens`, `min_length` and `stop_strings`.
        - Biases and penalties: `repetition_penalty`, `no_repeat_ngram_size`, `sequence_bias`,
          `bad_words_ids`, `suppress_tokens`, `begin_suppress_tokens`, `forced_bos_token_id` and
          `forced_eos_token_id`.

        With `do_sample` true, the defaults are a temperature of 1 and a `top_k` of 50, as in
        transformers. With `do_sample` false, decoding is greedy unless you pass a sampling option.
        If `do_sample` is not set, the temperature defaults to 0.8, whereas transformers decodes
        greedily.

        These settings are not implemented, and raise `ModelError` until you turn them off:
        `num_beams`, `num_return_sequences`, `penalty_alpha`, `dola_layers`, `guidance_scale`,
        `constraints`, `force_words_ids`, `token_healing`, `watermarking_config`, `max_time`,
        `exponential_decay_length_penalty`, `force_bos_token_to_be_generated`,
        `encoder_repetition_penalty` and `encoder_no_repeat_ngram_size`. When sampling, so do
        `typical_p`, `top_h`, `epsilon_cutoff` and `eta_cutoff`.

        Args:
            prompt: The prompt's tokens, as from `Tokenizer.encode` or `Tokenizer.chat`.
            max_tokens: The maximum number of new tokens. The default is the model's, or 128.
            temperature: Divides the logits. 0 selects greedy decoding.
            top_k: Keep only the k most likely tokens. The vocabulary's size keeps all of them.
            top_p: Of those, keep the fewest that hold this share of their probability. Tokens that
                tie with the last one are kept too.
            seed: Makes the sampling repeatable. Without it, a seed is drawn from the engine's
                random state, which `pt.manual_seed` sets.
            stop: Stop tokens that replace the `stop_tokens` of the model and of a `ChatPrompt`.
            **settings: Overrides of the model's `generation_config`. None turns a setting off, as
                in `repetition_penalty=None`.

        Raises:
            ShapeError: If the prompt is longer than the model's context. It is never truncated.
        """
        model = self._model
        tokens = model._check_tokens(prompt)
        if tokens.ndim != 1 or not tokens.size:
            raise pt.ShapeError(
                f"a prompt must be a non-empty list of tokens, not of shape {tokens.shape}"
            )
        model._check_length(len(tokens), "a prompt")
        named = {
            "max_new_tokens": None
            if max_tokens is None
            else check_count(max_tokens, "max_tokens", 0),
            "temperature": temperature,
            "top_k": None if top_k is None else check_count(top_k, "top_k"),
            "top_p": top_p,
        }
        settings |= {key: value for key, value in named.items() if value is not None}
        rules = GenerationRules(model, settings, len(tokens), self._stop_tokens(prompt, stop))
        if rules.stop_strings and self._tokenizer is None:
            if model._source is None:
                raise pt.ArgumentError(
                    "stop_strings need a tokenizer, so the model must come from load()"
                )
            self._tokenizer = Tokenizer(model._source)
        # The last token is never fed back, so it takes no room in the context.
        count = min(rules.max_tokens, model.context - len(tokens) + 1)
        # A model's own limit is often its whole context, so then the cache grows only on demand.
        expected = min(count, DEFAULT_TOKENS) if max_tokens is None else count
        seed_sequence = (
            None if seed is None else np.random.SeedSequence(check_count(seed, "seed", 0))
        )
        # A new generation takes over the cache, which invalidates any earlier iterator.
        self._generation = generation = object()
        self._ended = None
        with model.device.activate(), pt.no_grad():
            self._reserve_cache(len(tokens) + max(expected - 1, 0))
            if seed_sequence is not None:
                self._seed.assign(seed_sequence.generate_state(1)[0])
            elif rules.sampling:
                self._seed.assign(pt.random.integers((), 0, 2**32, dtype=pt.uint32))
            self._prefill(tokens)
            self._sample.program(rules.adjustments(tokens.tolist()), *rules.sampling)
            if count > 1 and self._grown is None:
                self._forward.program()
        return self._decode_loop(generation, tokens.tolist(), count, rules)

    def _stop_tokens(self, prompt: object, stop: Iterable[int] | int | None) -> Sequence[int]:
        if stop is not None:
            return self._model._check_tokens([*stop] if np.iterable(stop) else [stop]).tolist()
        chat_stop_tokens = prompt.stop_tokens if isinstance(prompt, ChatPrompt) else ()
        return (*self._model.stop_tokens, *chat_stop_tokens)

    def _reserve_cache(self, length: int) -> None:
        model, old = self._model, self._cache
        is_compatible = old is not None and (old.position.device, old._dtype) == (
            model.device,
            model.dtype,
        )
        if old is not None and is_compatible and length <= old.capacity:
            return
        while self._capacity < length:
            self._capacity *= 2
        self._cache = self._grown = old = None
        self._forward.clear_cache()
        if not is_compatible:
            self._forward_any.clear_cache()
            self._sample.clear_cache()
            self._logits = pt.asarray(np.zeros(model.vocabulary, np.float32))
            self._token, self._seed = pt.asarray([0]), pt.asarray(np.uint32(0))
        self._cache = Cache(model, min(self._capacity, model.context))
        if is_compatible:
            buffers = dict(self._cache.named_buffers())
            self._grown = buffers.pop("position"), buffers

    def _prefill(self, prompt: np.ndarray) -> None:
        """Fill the KV cache. Padding is written beyond the position, where attention masks it."""
        assert self._cache is not None
        size = next((size for size in _PREFILL_SIZES if size >= len(prompt)), _PREFILL_SIZES[-1])
        size = min(size, self._cache.capacity)
        for start in range(0, len(prompt), size):
            # If the last chunk's padding would overrun the cache, it starts earlier and repeats
            # some tokens.
            first = min(start, self._cache.capacity - size)
            chunk = prompt[first : first + size]
            self._cache.position.assign(first)
            self._run_forward(np.pad(chunk, (0, size - len(chunk))), np.int32(len(chunk)))

    def _run_forward(self, *arguments: Any) -> None:
        if self._grown is None:
            self._forward(*arguments)
        else:
            self._forward_any(*self._grown, *arguments)

    def _forward_step(self, chunk: pt.Tensor | None = None, count: pt.Tensor | None = None) -> None:
        self._advance(self._cache, chunk, count)

    def _forward_step_with(
        self,
        position: pt.Tensor,
        buffers: dict[str, pt.Tensor],
        chunk: pt.Tensor | None = None,
        count: pt.Tensor | None = None,
    ) -> None:
        self._advance(CacheArguments(self._model, position, buffers), chunk, count)

    def _advance(self, cache: Any, chunk: pt.Tensor | None, count: pt.Tensor | None) -> None:
        """Prefill `count` tokens of a chunk, or else decode the last sampled token."""
        model = self._model
        if chunk is None or count is None:
            self._logits.assign(model(self._token, cache))
        else:
            end = cache.position + count
            self._logits.assign(model(chunk, cache, only=count - 1))
            cache.position.assign(end)

    def _sample_step(self, adjustments: pt.Tensor | None, *options: pt.Tensor) -> None:
        logits = (
            self._logits if adjustments is None else apply_adjustments(self._logits, adjustments)
        )
        self._token.assign(sample_token(logits, self._seed, *options))

    def _decode_loop(
        self, generation: object, tokens: list[int], count: int, rules: GenerationRules
    ) -> Iterator[int]:
        ended = "max-tokens" if count == rules.max_tokens else "context"
        for number in range(count):
            if generation is not self._generation:
                raise pt.ArgumentError(
                    "this Generator has started another generation. Use a separate Generator for "
                    "each sequence in progress"
                )
            token = self._next_token(tokens, rules, is_first=not number)
            if token in rules.stop_tokens:
                ended = "stop-token"
                break
            tokens.append(token)
            yield token
            if self._tokenizer and rules.ends_with_stop_string(tokens, self._tokenizer):
                ended = "stop-string"
                break
        if generation is self._generation:
            self._ended = ended

    def _next_token(self, tokens: list[int], rules: GenerationRules, *, is_first: bool) -> int:
        assert self._cache is not None
        with self._model.device.activate(), pt.no_grad():
            if len(tokens) > self._cache.capacity:
                self._reserve_cache(len(tokens))
                self._prefill(np.array(tokens, np.int32))
            elif not is_first:
                self._run_forward()
            self._sample(rules.adjustments(tokens), *rules.sampling)
            token: int = self._token.item()
        if token != NO_TOKEN:
            return token
        if np.isfinite(self._logits.numpy()).all():
            raise ModelError("the generation settings rule out every token: ban fewer of them")
        raise ModelError(
            f"the model's logits are not finite: its weights are damaged, or it overflows "
            f"in {self._model.dtype}"
        )
