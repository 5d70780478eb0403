"""Workloads of real sizes, as tapes to plan for a saved spec."""

import functools

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from tests.support import classifier_step


def _zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def _training(model, *shape):
    """Return a step that classifies a batch of this shape, and its inputs."""
    step = classifier_step(model, optim.AdamW(model.parameters()))
    return step, _zeros(*shape), _zeros(shape[0], dtype=np.int32)


def _mlp():
    return _training(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), 128, 784)


def _cnn():
    features = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(4096, 10)
    return _training(nn.Sequential(*features, *head), 64, 3, 32, 32)


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(256), nn.Linear(256, 768)
        self.mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def forward(self, x):
        heads = pt.permute_dims(self.qkv(self.norm(x)).reshape(8, 256, 3, 4, 64), (2, 0, 3, 1, 4))
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + pt.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape)
        return (x + self.mlp(x)).mean(axis=1)


def decoder_layer(x, weight, keys, values, mask):
    """One token's attention over a KV cache of (heads, capacity, depth), between projections."""
    heads, _, depth = keys.shape
    q = F.linear(F.rms_norm(x, heads * depth), weight).reshape(heads, 1, depth)
    mixed = F.scaled_dot_product_attention(q, keys, values, mask)
    return x + F.linear(mixed.reshape(x.shape), weight)


def _decoding(depth):
    cache, weight = _zeros(2048 // depth, 2048, depth), _zeros(2048, 2048, dtype=np.float16)

    def layer(x, weight, *others):
        return decoder_layer(x, weight.astype(pt.float32), *others)

    return layer, _zeros(1, 2048), weight, cache, cache, _zeros(2048, dtype=bool)


WORKLOADS = {
    "mlp": _mlp,
    "cnn": _cnn,
    "transformer": lambda: _training(_Transformer(), 8, 256, 256),
    "decoding-64": lambda: _decoding(64),
    "decoding-128": lambda: _decoding(128),
    "decoding-256": lambda: _decoding(256),
    "sort": lambda: (pt.sort, _zeros(1 << 20)),
    "scan": lambda: (pt.cumulative_sum, _zeros(1 << 22)),
    "fft": lambda: (pt.fft.fft, _zeros(64, 4096, dtype=np.complex64)),
    "gemm": lambda: (pt.matmul, _zeros(2048, 2048), _zeros(2048, 2048)),
}


@functools.cache
def tape_of(workload):
    with pt.Engine("reference"):
        function, *inputs = WORKLOADS[workload]()
        return pt.jit(function).tape(*inputs)
