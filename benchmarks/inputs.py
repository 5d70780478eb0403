"""The workloads' seeded inputs. `shrink` divides the sizes, for a trial on a CPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

import polytape as pt
from benchmarks.seeded import normal, padding_mask, periodic, weights
from polytape import nn
from polytape_models import GPT2, GPT2Config, Llama, LlamaConfig, ResNet, ResNetConfig

# BT.709 in the limited range, and ImageNet's statistics on a scale of 0 to 255.
LUMA = 1.164384
CHROMA = (0.0, 1.792741), (-0.213249, -0.532909), (2.112402, 0.0)
MEAN, DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
# Llama's later layers repeat the values of its first ones, because quantizing a billion weights
# takes half a minute. Every layer still has its own copy on the device.
_DISTINCT_LAYERS = 2


@dataclass(frozen=True)
class Inputs:
    """`weights` has the keys of a state dict, and `config` is whatever else describes the step."""

    arrays: list[np.ndarray]
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    config: Any = None


def mlp(layers: tuple[int, ...], batch: int, rng: Generator, shrink: int) -> Inputs:
    """Return a batch and its labels, then a weight and a bias for each layer."""
    batch = max(batch // shrink, 2)
    arrays = [normal(rng, batch, layers[0]), rng.integers(layers[-1], size=batch)]
    for before, after in itertools.pairwise(layers):
        arrays += [normal(rng, *s) / math.sqrt(before) for s in ((after, before), (after,))]
    return Inputs(arrays)


def matmul(sizes: tuple[int, int, int], dtype: str, rng: Generator, shrink: int) -> Inputs:
    m, k, n = (size // shrink for size in sizes)
    return Inputs([normal(rng, *shape).astype(dtype) for shape in ((m, k), (k, n))])


def gelu_layer(side: int, rng: Generator, shrink: int) -> Inputs:
    """Return float16 operands whose product is near 1, where GELU differs from ReLU."""
    x, weight = matmul((side, side, side), "float32", rng, shrink).arrays
    return Inputs([x.astype(np.float16), (weight / math.sqrt(len(weight))).astype(np.float16)])


def norm(rows: int, width: int, rng: Generator, shrink: int) -> Inputs:
    """Return x, its bias, the residual, and the norm's own weight and bias."""
    whole, row = (rows // shrink, width // shrink), (width // shrink,)
    return Inputs([normal(rng, *shape) for shape in (whole, row, whole, row, row)])


def attention(rng: Generator, shrink: int) -> Inputs:
    shape = max(8 // shrink, 2), max(12 // shrink, 2), 1024 // shrink, 64
    return Inputs([normal(rng, *shape).astype(np.float16) for _ in range(3)])


def masked_attention(rng: Generator, shrink: int) -> Inputs:
    """Return queries, keys, values and a boolean key-padding mask."""
    q, k, v = attention(rng, shrink).arrays
    return Inputs([q, k, v, padding_mask(rng, len(k), k.shape[2])[:, None, None]])


def vector(rng: Generator, shrink: int) -> Inputs:
    return Inputs([normal(rng, (4096 // shrink) ** 2)])


def signals(rng: Generator, shrink: int) -> Inputs:
    side = 4096 // shrink
    return Inputs([normal(rng, side, 2 * side).view(np.complex64)])


def image_batch(sizes: tuple[int, int, int], rng: Generator, shrink: int) -> np.ndarray:
    """Return RGB images. `sizes` are their number, their height and their width."""
    batch, height, width = (size // shrink for size in sizes)
    return normal(rng, max(batch, 4), 3, max(height, 32), max(width, 32))


def frame(rng: Generator, shrink: int) -> Inputs:
    """Return an NV12 frame, with the size to resize it to as `config`."""
    height, width = 180 // shrink * 2, 320 // shrink * 2
    nv12 = rng.integers(256, size=(height * 9 // 2, width * 3), dtype=np.uint8)
    return Inputs([nv12], config=(height, width))


def cnn_model(channels: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, *channels)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10)
    return nn.Sequential(*layers, *head)


def cnn(rng: Generator, shrink: int) -> Inputs:
    batch, channels = max(128 // shrink, 4), tuple(max(c // shrink, 4) for c in (32, 64, 128))
    arrays = [normal(rng, batch, 3, 32, 32), rng.integers(10, size=batch)]
    return Inputs(arrays, _weights(rng, cnn_model, channels, np.float32), channels)


def resnet18(rng: Generator, shrink: int) -> Inputs:
    widths, side = tuple(max(w // shrink, 8) for w in (64, 128, 256, 512)), max(224 // shrink, 32)
    config = ResNetConfig(widths=widths, stem=widths[0])
    picture = normal(rng, 1, 3, side, side).astype(np.float16)
    return Inputs([picture], _weights(rng, ResNet, config, np.float16), config)


def resnet50(sizes: tuple[int, int, int], rng: Generator, shrink: int) -> Inputs:
    return _resnet50([image_batch(sizes, rng, shrink).astype(np.float16)], rng, shrink)


def resnet50_batch(rng: Generator, shrink: int) -> Inputs:
    images = image_batch((64, 224, 224), rng, min(shrink, 4))  # Batch norm needs enough pixels.
    return _resnet50([images, rng.integers(1000, size=len(images))], rng, shrink)


def _resnet50(arrays: list[np.ndarray], rng: Generator, shrink: int) -> Inputs:
    """Give each block's last batch norm a small gain, as training recipes do.

    With a gain of 1, rounding errors swamp the gradients of a random ResNet-50.
    """
    widths = tuple(max(w // shrink, 32) for w in (256, 512, 1024, 2048))
    depths = tuple(max(depth // shrink, 1) for depth in (3, 4, 6, 3))
    config = ResNetConfig(depths=depths, widths=widths, stem=widths[0] // 4, bottleneck=0.25)
    state = _weights(rng, ResNet, config, arrays[0].dtype)
    state |= {key: x / 8 for key, x in state.items() if key.endswith("bn3.weight")}
    return Inputs(arrays, state, config)


def gpt2_batch(rng: Generator, shrink: int) -> Inputs:
    """Return a batch of tokens, and the next token after each."""
    config = _gpt2_config(shrink)
    text = rng.integers(config.vocab_size, size=(max(8 // shrink, 2), config.n_positions + 1))
    arrays = [text[:, :-1].copy(), text[:, 1:].flatten()]
    return Inputs(arrays, _weights(rng, GPT2, config, np.float32), config)


def gpt2_token(rng: Generator, shrink: int) -> Inputs:
    config = _gpt2_config(shrink)
    arrays = _decoding(rng, shrink, config.vocab_size, config.n_layer, config.n_head)
    return Inputs(arrays, _weights(rng, GPT2, config, np.float16), config)


def smollm2_token(rng: Generator, shrink: int) -> Inputs:
    layers, kv_heads = max(30 // shrink, 2), max(3 // shrink, 1)
    config = LlamaConfig(
        vocab_size=49152 // shrink,
        hidden_size=192 * kv_heads,
        intermediate_size=512 * kv_heads,
        num_hidden_layers=layers,
        num_attention_heads=3 * kv_heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=100000.0,
        tie_word_embeddings=True,
    )
    arrays = _decoding(rng, shrink, config.vocab_size, layers, kv_heads)
    return Inputs(arrays, _weights(rng, Llama, config, np.float16), config)


def llama(
    batch: int, length: int, position: int, slots: int, rng: Generator, shrink: int
) -> Inputs:
    """Return `length` tokens for each sequence of Llama 3.2 1B, their position and the KV cache."""
    layers, kv_heads = max(16 // shrink, 2), max(8 // shrink, 1)
    config = LlamaConfig(
        vocab_size=128256 // shrink,
        hidden_size=256 * kv_heads,
        intermediate_size=1024 * kv_heads,
        num_hidden_layers=layers,
        num_attention_heads=4 * kv_heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        tie_word_embeddings=True,
    )
    tokens = rng.integers(config.vocab_size, size=(batch, max(length // shrink, 1)))
    shape = layers, batch, kv_heads, slots // shrink, 64
    cached = [periodic(rng, shape, pt.bfloat16) for _ in range(2)]
    arrays = [tokens, np.array(position // shrink), *cached]
    state = _weights(rng, Llama, replace(config, num_hidden_layers=_DISTINCT_LAYERS), pt.bfloat16)
    parts = [key.removeprefix("layers.0.") for key in state if key.startswith("layers.0.")]
    for layer, part in itertools.product(range(_DISTINCT_LAYERS, layers), parts):
        state[f"layers.{layer}.{part}"] = state[f"layers.{layer % _DISTINCT_LAYERS}.{part}"]
    return Inputs(arrays, state, config)


def _gpt2_config(shrink: int) -> GPT2Config:
    count = max(12 // shrink, 2)
    return GPT2Config(
        vocab_size=50304 // shrink,
        n_positions=1024 // shrink,
        n_embd=64 * count,
        n_layer=count,
        n_head=count,
    )


def _decoding(
    rng: Generator, shrink: int, vocabulary: int, layers: int, heads: int
) -> list[np.ndarray]:
    """Return a token, its position, and each layer's KV cache.

    The slots past the position are random too, so that reading one changes the logits.
    """
    slots = 1024 // shrink
    cached = [normal(rng, layers, 1, heads, slots, 64).astype(np.float16) for _ in range(2)]
    return [rng.integers(vocabulary, size=(1, 1)), np.array(slots // 4), *cached]


def _weights(
    rng: Generator, model: Callable[[Any], nn.Module], config: Any, dtype: Any
) -> dict[str, np.ndarray]:
    with pt.Engine("reference", pool_bytes=0):
        shapes = {k: x.shape for k, x in nn.utils.skip_init(model, config).state_dict().items()}
    return weights(rng, shapes, dtype)
