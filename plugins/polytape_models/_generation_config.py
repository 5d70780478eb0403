"""Applies a model's generation_config.json: sampling options, logits processing and stopping.

The names and their meanings are those of transformers' GenerationConfig.
"""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._folder import Folder, ModelError, Settings
from polytape_models._language import LanguageModel, check_count
from polytape_models._tokenizer import Tokenizer

DEFAULT_TOKENS = 128
# A GPU may flush a much smaller temperature to zero, and then divide by it.
_MIN_TEMPERATURE = 1e-20
_SUPPORTED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("repetition_penalty", "no_repeat_ngram_size", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
# The unsupported settings, each with the value at which it has no effect.
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), 1),
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "penalty_alpha": 0},
    **dict.fromkeys(("token_healing", "force_bos_token_to_be_generated"), False),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
_KNOWN = (*_SUPPORTED, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING)


def configure(model: LanguageModel, folder: Folder) -> None:
    """Load a model's generation settings from generation_config.json, or else from config.json."""
    file = "generation_config.json" if folder.has("generation_config.json") else "config.json"
    settings = folder.settings(file)
    model.stop_tokens = _ids(settings, "eos_token_id")
    model.generation_config = {key: settings.values[key] for key in _KNOWN if key in settings}
    model._source = folder.source


class GenerationRules:
    """The settings for one generation: the model's, with the caller's overrides."""

    def __init__(
        self,
        model: LanguageModel,
        overrides: Mapping[str, Any],
        prompt_length: int,
        stop_tokens: Collection[int],
    ) -> None:
        if unknown := sorted({*model.generation_config, *overrides} - {*_KNOWN}):
            raise pt.ArgumentError(
                f"there is no generation setting {unknown[0]!r}, only {', '.join(_SUPPORTED)}"
            )
        given = {**model.generation_config, **overrides}
        given = {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}
        settings = Settings(given, "the generation config")
        self._vocabulary, self._prompt_length = model.vocabulary, prompt_length
        self.stop_tokens = frozenset(stop_tokens)
        self.sampling = _sampling_options(settings, overrides, model.vocabulary)
        _check_neutral(
            settings, _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING if self.sampling else _UNSUPPORTED
        )
        self.max_tokens = _max_tokens(settings, prompt_length)
        self._min_tokens = _count(settings, "min_length") - prompt_length
        if "min_new_tokens" in settings:
            self._min_tokens = _count(settings, "min_new_tokens")

        self._penalty = settings.get("repetition_penalty", float, 1.0)
        if self._penalty <= 0:
            raise ModelError(f"'repetition_penalty' must be positive, not {self._penalty}")
        self._ngram = _count(settings, "no_repeat_ngram_size")
        self._biases = _sequence_biases(settings, self.stop_tokens, model.vocabulary)
        self._suppressed = _ids(settings, "suppress_tokens")
        self._suppressed_first = _ids(settings, "begin_suppress_tokens")
        self._forced_first = _ids(settings, "forced_bos_token_id")
        self._forced_last = _ids(settings, "forced_eos_token_id")

        strings = given.get("stop_strings")
        self.stop_strings: tuple[str, ...] = (
            (strings,)
            if isinstance(strings, str)
            else settings.get_list("stop_strings", str, default=())
        )
        if "" in self.stop_strings:
            raise ModelError(
                f"'stop_strings' must hold strings that are not empty, not {strings!r}"
            )

    def adjustments(self, text: Sequence[int]) -> np.ndarray | None:
        """Return the logit biases and repetition penalties for the next token, as two rows.

        Return None if no setting changes the logits.
        """
        generated = len(text) - self._prompt_length
        banned = [*self._suppressed]
        # After a forced BOS token, the second token counts as the first.
        if generated == int(self._prompt_length == 1 and bool(self._forced_first)):
            banned += self._suppressed_first
        forced = self._forced_first if len(text) == 1 else ()
        if generated == self.max_tokens - 1:
            forced = self._forced_last or forced
        if not forced:
            banned += self.stop_tokens if generated < self._min_tokens else ()
            banned += _repeated_ngram_tokens(text, self._ngram)
        if not (banned or forced or self._biases or self._penalty != 1):
            return None
        rows = np.zeros((2, self._vocabulary), np.float32)
        bias, penalty = rows
        penalty[:] = 1
        penalty[text] = self._penalty
        if forced:
            bias[:] = -math.inf
            bias[self._in_vocabulary(forced)] = 0
        else:
            for (*prefix, last), amount in self._biases:
                if text[max(len(text) - len(prefix), 0) :] == prefix:
                    bias[last] += amount
        bias[self._in_vocabulary(banned)] = -math.inf
        return rows

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """Drop the tokens that the model cannot produce, such as an unused end token."""
        return [token for token in tokens if 0 <= token < self._vocabulary]

    def ends_with_stop_string(self, text: Sequence[int], tokenizer: Tokenizer) -> bool:
        """Return whether the last token completes a stop string, which may begin in the prompt."""
        if not self.stop_strings:
            return False
        before, after = (tokenizer._decode_raw(x, special=True) for x in (text[:-1], text))
        old = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))
        return any(x in after[max(old - len(x) + 1, 0) :] for x in self.stop_strings)


def _check_neutral(settings: Settings, neutral: Mapping[str, Any]) -> None:
    for key, value in neutral.items():
        if key in settings and settings.values[key] != value:
            raise ModelError(
                f"{settings.where} has {key}={json.dumps(settings.values[key]):.80}, which is not "
                f"implemented. To generate without it, pass {key}=None, or --set {key}=null"
            )


def _sampling_options(
    settings: Settings, overrides: Mapping[str, Any], vocabulary: int
) -> list[Any]:
    """Return the run-time arguments of `sample_token`. Omitted ones are not compiled in."""
    samples = settings.get("do_sample", bool, None)
    defaults = {"temperature": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    if samples:
        defaults |= {"temperature": 1.0, "top_k": 50}  # The defaults of transformers.
    temperature, top_k, top_p, min_p = (
        settings.values[key] if key in settings else default for key, default in defaults.items()
    )
    if not 0 <= _real(temperature) < math.inf:
        raise pt.ArgumentError(
            f"the temperature must be a finite number of at least 0, not {temperature!r}"
        )
    if not 0 < _real(top_p) <= 1:
        raise pt.ArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if not 0 <= _real(min_p) <= 1:
        raise pt.ArgumentError(f"min_p must be from 0 to 1, not {min_p!r}")
    kept = min(check_count(top_k, "top_k", 0) or vocabulary, vocabulary)
    caller_samples = overrides.keys() & defaults.keys() and "do_sample" not in overrides
    if not temperature or (samples is False and not caller_samples):
        return []
    options: list[Any] = [min(max(float(temperature), _MIN_TEMPERATURE), 1 / _MIN_TEMPERATURE)]
    if kept < vocabulary or top_p < 1 or min_p:
        options += [np.int32(kept), float(top_p)]
    return [*options, float(min_p)] if min_p else options


def _real(given: Any) -> Any:
    """Return NaN for anything but a real number, so that every range check fails."""
    return given if isinstance(given, numbers.Real) else math.nan


def _max_tokens(settings: Settings, prompt_length: int) -> int:
    if "max_new_tokens" in settings:
        return _count(settings, "max_new_tokens")
    if "max_length" not in settings:
        return DEFAULT_TOKENS
    length = _count(settings, "max_length")
    if length <= prompt_length:
        raise pt.ShapeError(
            f"a prompt of {prompt_length} tokens leaves no room in the model's max_length of "
            f"{length}: give max_tokens"
        )
    return length - prompt_length


def _count(settings: Settings, key: str) -> int:
    return check_count(settings.values[key], key, 0) if key in settings else 0


def _ids(settings: Settings, key: str) -> tuple[int, ...]:
    """Read a setting that is one token or a list of tokens."""
    given = settings.values[key] if key in settings else []
    tokens = tuple(given) if isinstance(given, list) else (given,)
    if any(type(token) is not int for token in tokens):
        raise ModelError(f"{settings.where}: {key!r} must hold integers, not {given!r:.80}")
    return tokens


def _sequence_biases(
    settings: Settings, stop_tokens: Collection[int], vocabulary: int
) -> list[tuple[Sequence[int], float]]:
    """Return (sequence, bias) pairs.

    A bias is added to the sequence's last token when the text ends with its other tokens.
    """
    words = settings.get("bad_words_ids", list, [])
    pairs: list[Any] = [
        [word, -math.inf] for word in words if word not in [[x] for x in stop_tokens]
    ]
    pairs += settings.get("sequence_bias", list, [])
    for pair in pairs:
        match pair:
            case [[_, *_] as tokens, float() | int()] if all(
                type(token) is int and 0 <= token < vocabulary for token in tokens
            ):
                continue
        raise ModelError(
            f"{settings.where}: 'bad_words_ids' must hold lists of the model's {vocabulary} "
            f"tokens, and 'sequence_bias' pairs of such a list and a number, not {pair!r:.80}"
        )
    return pairs


def _repeated_ngram_tokens(text: Sequence[int], size: int) -> list[int]:
    """Return the tokens that would complete an n-gram that is already in the text."""
    if not 0 < size <= len(text):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(text), size)
    matches = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
    return ngrams[matches, -1].tolist()
