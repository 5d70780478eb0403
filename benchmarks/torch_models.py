"""The networks in PyTorch, as functions of a state dict with the keys of Polytape's models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

Weights = dict[str, Any]
# Takes a layer's index and its queries, keys and values of shape (batch, heads, tokens, depth).
Attend = Callable[[int, Any, Any, Any], Any]


def cnn(w: Weights, x: Any, stages: int) -> Any:
    for stage in range(stages):
        x = F.conv2d(x, w[f"{4 * stage}.weight"], padding=1)
        x = F.max_pool2d(F.relu(_batch_norm(w, f"{4 * stage + 1}", x, training=True)), 2)
    return _linear(w, f"{4 * stages + 2}", x.mean((2, 3)))


def resnet(w: Weights, x: Any, config: Any, training: bool = False) -> Any:
    def conv_bn(conv: str, norm: str, x: Any, stride: int) -> Any:
        weight = w[f"{conv}.weight"]
        x = F.conv2d(x, weight, w.get(f"{conv}.bias"), stride, weight.shape[-1] // 2)
        return _batch_norm(w, norm, x, training) if f"{norm}.weight" in w else x

    last = 3 if config.bottleneck else 2  # The convolution before a block's last has its stride.
    x = F.max_pool2d(F.relu(conv_bn("conv1", "bn1", x, 2)), 3, 2, 1)
    for stage, depth in enumerate(config.depths, 1):
        for block in range(depth):
            at, stride, y = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1, x
            for n in range(1, last):
                y = F.relu(
                    conv_bn(f"{at}.conv{n}", f"{at}.bn{n}", y, stride if n == last - 1 else 1)
                )
            y = conv_bn(f"{at}.conv{last}", f"{at}.bn{last}", y, 1)
            if f"{at}.downsample.0.weight" in w:
                x = conv_bn(f"{at}.downsample.0", f"{at}.downsample.1", x, stride)
            x = F.relu(x + y)
    return _linear(w, "fc", x.mean((2, 3)))


def fold_batch_norms(w: Weights) -> Weights:
    """Return a ResNet's weights with each batch norm folded into the convolution before it."""
    folded = {key: x for key, x in w.items() if key.startswith("fc.")}
    for conv in (key.removesuffix(".weight") for key, x in w.items() if x.ndim == 4):
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        mean, variance, gain, bias = (w[f"{norm}.{part}"].float() for part in _NORM_PARTS)
        scale, weight = gain * (variance + 1e-5).rsqrt(), w[f"{conv}.weight"]
        folded[f"{conv}.weight"] = (weight * scale[:, None, None, None]).to(weight.dtype)
        folded[f"{conv}.bias"] = (bias - mean * scale).to(weight.dtype)
    return folded


def gpt2(w: Weights, tokens: Any, positions: Any, attend: Attend, layers: int, heads: int) -> Any:
    def norm(key: str, x: Any) -> Any:
        return F.layer_norm(x, x.shape[-1:], w[f"{key}.weight"], w[f"{key}.bias"])

    x = F.embedding(tokens, w["wte.weight"]) + F.embedding(positions, w["wpe.weight"])
    for layer in range(layers):
        at = f"h.{layer}"
        parts = _linear(w, f"{at}.attn.c_attn", norm(f"{at}.ln_1", x)).chunk(3, -1)
        q, k, v = (_split_heads(part, heads) for part in parts)
        x = x + _linear(w, f"{at}.attn.c_proj", _merge_heads(attend(layer, q, k, v)))
        hidden = F.gelu(_linear(w, f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x)), approximate="tanh")
        x = x + _linear(w, f"{at}.mlp.c_proj", hidden)
    return _linear(w, "wte", norm("ln_f", x))


def llama(w: Weights, tokens: Any, positions: Any, attend: Attend, config: Any) -> Any:
    """Return the last token's logits. `w` must also hold the result of `rope_tables`."""

    def norm(key: str, x: Any) -> Any:
        return F.rms_norm(x, x.shape[-1:], w[f"{key}.weight"], config.rms_norm_eps)

    def rope(x: Any) -> Any:
        return x * cos + x.roll(x.shape[-1] // 2, -1) * sin

    cos, sin = F.embedding(positions, w["cos"]), F.embedding(positions, w["sin"])
    x = F.embedding(tokens, w["embed_tokens.weight"])
    for layer in range(config.num_hidden_layers):
        at = f"layers.{layer}"
        h = norm(f"{at}.input_layernorm", x)
        q = _split_heads(_linear(w, f"{at}.self_attn.q_proj", h), config.num_attention_heads)
        k = _split_heads(_linear(w, f"{at}.self_attn.k_proj", h), config.num_key_value_heads)
        v = _split_heads(_linear(w, f"{at}.self_attn.v_proj", h), config.num_key_value_heads)
        attended = _merge_heads(attend(layer, rope(q), rope(k), v))
        x = x + _linear(w, f"{at}.self_attn.o_proj", attended)
        h = norm(f"{at}.post_attention_layernorm", x)
        gated = F.silu(_linear(w, f"{at}.mlp.gate_proj", h)) * _linear(w, f"{at}.mlp.up_proj", h)
        x = x + _linear(w, f"{at}.mlp.down_proj", gated)
    return _linear(w, "embed_tokens", norm("norm", x[:, -1:]))


def rope_tables(config: Any, slots: int, like: Any) -> Weights:
    depth = config.hidden_size // config.num_attention_heads
    frequencies = config.rope_theta ** (-torch.arange(0, depth, 2, dtype=torch.float64) / depth)
    angles = torch.arange(slots)[:, None] * frequencies
    cos, sin = angles.cos().to(like), angles.sin().to(like)
    return {"cos": torch.cat([cos, cos], -1), "sin": torch.cat([-sin, sin], -1)}


_NORM_PARTS = "running_mean", "running_var", "weight", "bias"


def _batch_norm(w: Weights, key: str, x: Any, training: bool) -> Any:
    return F.batch_norm(x, *(w[f"{key}.{part}"] for part in _NORM_PARTS), training=training)


def _linear(w: Weights, key: str, x: Any) -> Any:
    weight, bias = w[f"{key}.weight"], w.get(f"{key}.bias")
    # Inductor writes its own matrix-vector kernel for mm, and calls cuBLAS for addmm.
    if bias is not None and torch.compiler.is_compiling() and x.numel() == x.shape[-1]:
        return F.linear(x, weight) + bias
    return F.linear(x, weight, bias)


def _split_heads(x: Any, heads: int) -> Any:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _merge_heads(x: Any) -> Any:
    return x.transpose(1, 2).flatten(2)
