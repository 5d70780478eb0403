"""The Llama family, and the mapping from its checkpoints."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape_models._folder import ModelError, Settings
from polytape_models._language import AttentionContext, LanguageModel, split_heads
from polytape_models._weights import ModelPlan, WeightKey

# Bounds the RoPE frequencies, which are computed before the weights are checked.
_MAX_HEAD_SIZE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The hyperparameters of a Llama model, named as in config.json except for these two.

    Attributes:
        qkv_bias: Whether the query, key and value projections have a bias, as in Qwen2.
        rope_frequencies: Explicit RoPE frequencies, which replace the powers of `rope_theta`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_frequencies: tuple[float, ...] | None = None
    sliding_window: int | None = None
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self._kv_heads:
            raise pt.ArgumentError(
                f"{self.num_attention_heads} attention heads are not divisible by {self._kv_heads} "
                "KV heads"
            )
        if self._head_size % 2 or not self._head_size:
            raise pt.ArgumentError(
                f"the head size must be even and positive, not {self._head_size}"
            )

    @property
    def _kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.config, self.layer = config, layer
        width, bias = config.hidden_size, config.attention_bias or config.qkv_bias
        q_width, kv_width = (
            n * config._head_size for n in (config.num_attention_heads, config._kv_heads)
        )
        self.q_proj = nn.Linear(width, q_width, bias)
        self.k_proj = nn.Linear(width, kv_width, bias)
        self.v_proj = nn.Linear(width, kv_width, bias)
        self.o_proj = nn.Linear(q_width, width, config.attention_bias)

    def forward(self, x: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        config = self.config
        q, k, v = (
            split_heads(f(x), config._head_size) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (
            F.rope(y, step.positions, base=config.rope_theta, frequencies=config.rope_frequencies)
            for y in (q, k)
        )
        return self.o_proj(step.attend(self.layer, q, k, v))


class _MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(width, inner, config.mlp_bias)
        self.up_proj = nn.Linear(width, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, width, config.mlp_bias)

    def forward(self, x: pt.Tensor) -> pt.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _Block(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = _MLP(config)

    def forward(self, x: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), step)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel):
    """Llama 1 to 3, SmolLM, Mistral and Qwen2: RMSNorm, RoPE, grouped-query attention and SwiGLU.

    The constructor gives random weights; use `load` for trained ones. The state dict has the keys
    of transformers without the `model.` prefix, and without a tied `lm_head`.
    """

    def __init__(self, config: LlamaConfig) -> None:
        self.config, self.vocabulary = config, config.vocab_size
        self.context, self._window = config.max_position_embeddings, config.sliding_window
        self._kv_shape = config.num_hidden_layers, config._kv_heads, config._head_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else nn.Linear(config.hidden_size, config.vocab_size, False)

    @property
    def _embedding(self) -> nn.Embedding:
        return self.embed_tokens

    def _run_layers(self, tokens: pt.Tensor, step: AttentionContext) -> pt.Tensor:
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x, step)
        return self.norm(x)


def plan(settings: Settings) -> ModelPlan:
    kind = settings.get("model_type", str)
    settings.choice("hidden_act", ["silu", "swish"])
    settings.choice("rope_interleaved", [False])
    settings.choice("use_sliding_window", [False])
    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    flags = "attention_bias", "mlp_bias", "tie_word_embeddings"
    rope = settings.section("rope_scaling")
    if not rope.values:
        rope = settings.section("rope_parameters")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise ModelError(f"{rope.where}: RoPE settings for each type of layer are not supported")
    for section in (settings, rope):
        section.choice("partial_rotary_factor", [1])
    window = 4096 if kind == "mistral" else None
    if window and "sliding_window" in settings.values:  # Only an explicit null turns it off.
        window = settings.get("sliding_window", int, None)
    layers = set(settings.get_list("layer_types", str, default=()))
    if layers - {"sliding_attention" if window else "full_attention"}:
        raise ModelError(
            f"{settings.where}: 'layer_types' with different attention windows are not supported"
        )
    context = {"mistral": 131072, "qwen2": 32768}.get(kind, 2048)
    config = LlamaConfig(
        **{name: settings.get(name, int) for name in (*sizes, "num_attention_heads")},
        **{name: settings.get(name, bool, False) for name in flags},
        num_key_value_heads=settings.get("num_key_value_heads", int, None),
        head_dim=settings.get("head_dim", int, None),
        max_position_embeddings=settings.get("max_position_embeddings", int, context),
        rms_norm_eps=settings.get("rms_norm_eps", float, 1e-6),
        rope_theta=rope.get("rope_theta", float, settings.get("rope_theta", float, 10000.0)),
        sliding_window=window,
        qkv_bias=kind == "qwen2",
    )
    if config._head_size > _MAX_HEAD_SIZE:
        raise ModelError(
            f"{settings.where}: a head can have at most {_MAX_HEAD_SIZE} features, not "
            f"{config._head_size}"
        )
    config = replace(config, rope_frequencies=_scaled_frequencies(settings, rope, config))
    heads, count = config.num_attention_heads + config._kv_heads, config.num_hidden_layers
    rows = config.vocab_size + count * (
        2 * heads * config._head_size + 3 * config.intermediate_size
    )
    return ModelPlan(lambda: Llama(config), map_key, count, rows * config.hidden_size)


def _scaled_frequencies(
    settings: Settings, rope: Settings, config: LlamaConfig
) -> tuple[float, ...] | None:
    kind = rope.choice(
        "rope_type" if "rope_type" in rope else "type", ["default", "linear", "llama3"]
    )
    if kind == "default":
        return None
    factor = rope.get("factor", float)
    if factor <= 0:
        raise ModelError(f"{rope.where}: 'factor' must be positive, not {factor}")
    unscaled = config.rope_theta ** (-np.arange(0, config._head_size, 2) / config._head_size)
    kept = np.zeros_like(unscaled)
    if kind == "llama3":  # Llama 3 leaves the high frequencies unscaled.
        key = "original_max_position_embeddings"
        turns = unscaled / (2 * math.pi) * (settings if key in settings else rope).get(key, int)
        ends = [rope.get(f"{end}_freq_factor", float) for end in ("low", "high")]
        kept = np.interp(turns, ends, [0, 1])
    return tuple((unscaled * (kept + (1 - kept) / factor)).tolist())


def map_key(name: str) -> WeightKey | None:
    return None if name.endswith("rotary_emb.inv_freq") else WeightKey(name.removeprefix("model."))
