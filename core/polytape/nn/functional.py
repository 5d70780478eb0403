"""Layers as functions, with PyTorch's names and arguments."""

from polytape._ops.elementwise.transcendental import tanh
from polytape._ops.linalg.matmul import linear
from polytape._ops.nn.activations import (
    elu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
)
from polytape._ops.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from polytape._ops.nn.cross_entropy import cross_entropy, nll_loss
from polytape._ops.nn.dropout import dropout, dropout1d, dropout2d
from polytape._ops.nn.embeddings import embedding, rope
from polytape._ops.nn.gelu import gelu
from polytape._ops.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    l1_loss,
    mse_loss,
)
from polytape._ops.nn.norms import batch_norm, group_norm, layer_norm, rms_norm
from polytape._ops.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from polytape._ops.nn.resizing import interpolate, pad
from polytape._ops.nn.sdpa import scaled_dot_product_attention
from polytape._ops.nn.softmax import log_softmax, softmax
from polytape._ops.nn.windows import fold, unfold

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "elu",
    "embedding",
    "fold",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "mse_loss",
    "nll_loss",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "unfold",
]
