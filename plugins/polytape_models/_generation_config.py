"""What a model's generation_config.json says about choosing tokens and stopping.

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
from polytape_models._language import LanguageModel, count_of
from polytape_models._tokenizer import Tokenizer

DEFAULT_TOKENS = 128
_COLDEST = 1e-20  # A GPU may take a far smaller temperature for zero, and divide by it.
_FOLLOWED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("repetition_penalty", "no_repeat_ngram_size", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
# The settings that are not implemented, each with the value at which it does nothing.
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_REFUSED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), 1),
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "penalty_alpha": 0},
    **dict.fromkeys(("token_healing", "force_bos_token_to_be_generated"), False),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
_KNOWN = (*_FOLLOWED, *_REFUSED, *_REFUSED_IN_SAMPLING)


def configure(model: LanguageModel, folder: Folder) -> None:
    """Give a model its folder's settings. config.json counts only without the other file."""
    file = "generation_config.json" if folder.has("generation_config.json") else "config.json"
    settings = folder.settings(file)
    model.stop_tokens = _ids(settings, "eos_token_id")
    model.generation_config = {key: settings.values[key] for key in _KNOWN if key in settings}
    model._source = folder.source


class GenerationRules:
    """The settings for one text: the model's, with the caller's in their place."""

    def __init__(
        self,
        model: LanguageModel,
        overrides: Mapping[str, Any],
        prompt_length: int,
        stop_tokens: Collection[int],
    ) -> None:
        if unknown := sorted({*model.generation_config, *overrides} - {*_KNOWN}):
            raise pt.ArgumentError(
                f"there is no generation setting {unknown[0]!r}, only {', '.join(_FOLLOWED)}"
            )
        given = {**model.generation_config, **overrides}
        given = {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}
        settings = Settings(given, "the generation config")
        self._vocabulary, self._start = model.vocabulary, prompt_length
        self.stop_tokens = frozenset(stop_tokens)
        self.sampling = _sampling(settings, overrides, model.vocabulary)
        _refuse(settings, _REFUSED | _REFUSED_IN_SAMPLING if self.sampling else _REFUSED)
        self.max_tokens = _max_tokens(settings, prompt_length)
        self._min_tokens = _count(settings, "min_length") - prompt_length
        if "min_new_tokens" in settings:
            self._min_tokens = _count(settings, "min_new_tokens")

        self._penalty = settings.get("repetition_penalty", float, 1.0)
        if self._penalty <= 0:
            raise ModelError(f"'repetition_penalty' must be positive, and is {self._penalty}")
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
            else settings.several("stop_strings", str, default=())
        )
        if "" in self.stop_strings:
            raise ModelError(f"'stop_strings' holds texts that are not empty, not {strings!r}")

    def adjustments(self, text: Sequence[int]) -> np.ndarray | None:
        """For the token after `text`: a row of biases for the logits, and one of penalties."""
        made = len(text) - self._start
        banned = [*self._suppressed]
        # A forced first token moves the beginning on by one.
        if made == int(self._start == 1 and bool(self._forced_first)):
            banned += self._suppressed_first
        forced = self._forced_first if len(text) == 1 else ()
        if made == self.max_tokens - 1:
            forced = self._forced_last or forced
        if not forced:
            banned += self.stop_tokens if made < self._min_tokens else ()
            banned += _repeating(text, self._ngram)
        if not (banned or forced or self._biases or self._penalty != 1):
            return None
        rows = np.zeros((2, self._vocabulary), np.float32)
        bias, penalty = rows
        penalty[:] = 1
        penalty[text] = self._penalty
        if forced:
            bias[:] = -math.inf
            bias[self._within(forced)] = 0
        else:
            for (*prefix, last), amount in self._biases:
                if text[max(len(text) - len(prefix), 0) :] == prefix:
                    bias[last] += amount
        bias[self._within(banned)] = -math.inf
        return rows

    def _within(self, tokens: Sequence[int]) -> list[int]:
        """The model never gives a token beyond its vocabulary, such as an unused end token."""
        return [token for token in tokens if 0 <= token < self._vocabulary]

    def ends_with_stop_string(self, text: Sequence[int], tokenizer: Tokenizer) -> bool:
        """Whether the last token completes one, which may begin in the prompt."""
        if not self.stop_strings:
            return False
        before, after = (tokenizer._decoded(x, special=True) for x in (text[:-1], text))
        old = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))
        return any(x in after[max(old - len(x) + 1, 0) :] for x in self.stop_strings)


def _refuse(settings: Settings, neutral: Mapping[str, Any]) -> None:
    for key, value in neutral.items():
        if key in settings and settings.values[key] != value:
            raise ModelError(
                f"{settings.where} has {key}={json.dumps(settings.values[key]):.80}, which is not "
                f"implemented. To generate without it, pass {key}=None, or --set {key}=null"
            )


def _sampling(settings: Settings, overrides: Mapping[str, Any], vocabulary: int) -> list[Any]:
    """The run-time inputs of `choose`. Those that are left out cost nothing."""
    samples = settings.get("do_sample", bool, None)
    defaults = {"temperature": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    if samples:
        defaults |= {"temperature": 1.0, "top_k": 50}  # Those of transformers.
    temperature, top_k, top_p, min_p = (
        settings.values[key] if key in settings else default for key, default in defaults.items()
    )
    if not 0 <= _real(temperature) < math.inf:
        raise pt.ArgumentError(f"the temperature is a number from 0 up, not {temperature!r}")
    if not 0 < _real(top_p) <= 1:
        raise pt.ArgumentError(f"top_p is above 0 and at most 1, not {top_p!r}")
    if not 0 <= _real(min_p) <= 1:
        raise pt.ArgumentError(f"min_p is from 0 to 1, not {min_p!r}")
    kept = min(count_of(top_k, "top_k", 0) or vocabulary, vocabulary)
    is_asked = overrides.keys() & defaults.keys() and "do_sample" not in overrides
    if not temperature or (samples is False and not is_asked):
        return []
    options: list[Any] = [min(max(float(temperature), _COLDEST), 1 / _COLDEST)]
    if kept < vocabulary or top_p < 1 or min_p:
        options += [np.int32(kept), float(top_p)]
    return [*options, float(min_p)] if min_p else options


def _real(given: Any) -> Any:
    """NaN, which is in no range, for what is not a number."""
    return given if isinstance(given, numbers.Real) else math.nan


def _max_tokens(settings: Settings, prompt_length: int) -> int:
    if "max_new_tokens" in settings:
        return _count(settings, "max_new_tokens")
    if "max_length" not in settings:
        return DEFAULT_TOKENS
    if (length := _count(settings, "max_length")) <= prompt_length:
        raise pt.ShapeError(
            f"a prompt of {prompt_length} tokens leaves no room in the model's max_length of "
            f"{length}: give max_tokens"
        )
    return length - prompt_length


def _count(settings: Settings, key: str) -> int:
    return count_of(settings.values[key], key, 0) if key in settings else 0


def _ids(settings: Settings, key: str) -> tuple[int, ...]:
    """One token, or a list of them."""
    given = settings.values[key] if key in settings else []
    tokens = tuple(given) if isinstance(given, list) else (given,)
    if any(type(token) is not int for token in tokens):
        raise ModelError(f"{settings.where}: {key!r} holds integers, not {given!r:.80}")
    return tokens


def _sequence_biases(
    settings: Settings, stop_tokens: Collection[int], vocabulary: int
) -> list[tuple[Sequence[int], float]]:
    """Each is added to its sequence's last token, where the text ends with the others."""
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
            f"{settings.where}: 'bad_words_ids' holds lists of the model's {vocabulary} tokens, "
            f"and 'sequence_bias' pairs of such a list and a number, unlike {pair!r:.80}"
        )
    return pairs


def _repeating(text: Sequence[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which the text already has."""
    if not 0 < size <= len(text):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(text), size)
    matches = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
    return ngrams[matches, -1].tolist()
