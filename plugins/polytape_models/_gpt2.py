"""GPT-2, and the mapping from its checkpoints."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape_models._folder import Settings
from polytape_models._language import AttentionContext, LanguageModel, split_heads
from polytape_models._weights import ModelPlan, WeightKey

_TANH_GELUS = "gelu_new", "gelu_pytorch_tanh", "gelu_fast"
_ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(_TANH_GELUS, functools.partial(F.gelu, approximate="tanh")),
    "gelu": F.gelu,
    "relu": F.relu,
}
# Transformers also accepts the names that other architectures use, and they take precedence.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """GPT-2's hyperparameters, named as in config.json. The defaults are those of GPT-2 124M."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise pt.ArgumentError(f"n_embd={self.n_embd} is not divisible by n_head={self.n_head}")
        if self.activation_function not in _ACTIVATIONS:
            raise pt.ArgumentError(
                f"the activation {self.activation_function!r} is not one of "
                f"{', '.join(_ACTIVATIONS)}"
            )


class _Attention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.layer, self.heads, self.head_size = (
            layer,
            config.n_head,
            config.n_embd // config.n_head,
        )
        self.scale = self.head_size**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1

    def forward(self, x: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        heads = split_heads(self.c_attn(x), self.head_size)
        q, k, v = (heads[:, i * self.heads : (i + 1) * self.heads] for i in range(3))
        return self.c_proj(step.attend(self.layer, q, k, v, self.scale))


class _MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc, self.c_proj = nn.Linear(config.n_embd, inner), nn.Linear(inner, config.n_embd)
        self.activation = _ACTIVATIONS[config.activation_function]

    def forward(self, x: pt.Tensor) -> pt.Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class _Block(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = _Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = _MLP(config)

    def forward(self, x: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        x = x + self.attn(self.ln_1(x), step)
        return x + self.mlp(self.ln_2(x))


class GPT2(LanguageModel):
    """GPT-2: learned position embeddings, LayerNorm and GELU, without dropout.

    The constructor gives random weights; use `load` for trained ones. The state dict has the keys
    of transformers without the `transformer.` prefix, and without a tied `lm_head`. Its matrices
    are `(out, in)` as in any `nn.Linear`, whereas transformers stores them transposed.
    """

    def __init__(self, config: GPT2Config) -> None:
        self.config, self.vocabulary, self.context = config, config.vocab_size, config.n_positions
        self._kv_shape = config.n_layer, config.n_head, config.n_embd // config.n_head
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(_Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else nn.Linear(config.n_embd, config.vocab_size, bias=False)

    @property
    def _embedding(self) -> nn.Embedding:
        return self.wte

    def _run_layers(self, tokens: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        x = self.wte(tokens) + self.wpe(step.positions)
        for block in self.h:
            x = block(x, step)
        return self.ln_f(x)


def plan(settings: Settings) -> ModelPlan:
    settings.choice("add_cross_attention", [False])
    given = {
        name: settings.get(name, int if default is None else type(default), default)
        for name, default in vars(GPT2Config()).items()
    }
    given |= {name: settings.get(key, int) for key, name in _ALIASES.items() if key in settings}
    config = GPT2Config(**given)
    width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    rows = config.vocab_size + config.n_positions + config.n_layer * (4 * width + 2 * inner)
    return ModelPlan(lambda: GPT2(config), map_key, config.n_layer, rows * width)


def map_key(name: str) -> WeightKey | None:
    """Checkpoints store the blocks' matrices as (in, out). Older ones include the causal mask."""
    key = name.removeprefix("transformer.")
    if re.fullmatch(r"h\.\d+\.attn\.(masked_)?bias", key):
        return None
    return WeightKey(key, transposed=bool(re.search(r"\.c_\w+\.weight$", key)))
