"""Layers that run unchanged in PyTorch and Polytape: `make(nn)`, and `call(layer, t, x)`."""

import numpy as np

from tests.nn.pytorch_cases import CHANCES, LABELS, WEIGHT
from tests.support import normal

LATER = np.triu(np.ones((4, 4), bool), 1)
PADDING = np.array([[False, False, False, True], [False, True, False, False]])
TOKENS = np.array([[1, 2, 2], [0, 4, 2]])


def on(*shape):
    return lambda layer, t, x: layer(x(*shape))


def trained_twice(*shape):
    """Update the running statistics with two batches, then evaluate."""
    return lambda layer, t, x: (layer(x(*shape)), layer(x(*shape) + 1), layer.eval()(x(*shape)))


def self_attention(*shape, **options):
    def call(layer, t, x):
        given = {name: t(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}
        return layer(*[x(*shape)] * 3, **given)

    return call


def plain(name, *arguments, shape=(3, 5), **options):
    return lambda nn: getattr(nn, name)(*arguments, **options), on(*shape)


def nested(nn):
    model = nn.Module()
    model.gain = nn.ParameterList([nn.Linear(2, 2).bias])
    model.blocks = nn.ModuleList([nn.Linear(3, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 2))])
    model.heads = nn.ModuleDict({"a": nn.Linear(2, 1, bias=False)})
    model.shift = nn.ParameterDict({"b": nn.Linear(1, 1).bias})
    model.forward = lambda x: model.heads["a"](
        model.blocks[-1](model.blocks[0](x)) * model.gain[0] + model.shift["b"]
    )
    return model


def encoder(nn):
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(6))


IMAGE, LINE = (2, 4, 7, 6), (2, 4, 9)
ACTIVATIONS = "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Softplus Hardtanh"

LAYERS = {
    **{name: plain(name) for name in (*ACTIVATIONS.split(), "Hardsigmoid", "Hardswish", "PReLU")},
    "leaky": plain("LeakyReLU", 0.3),
    "elu_alpha": plain("ELU", 0.5),
    "gelu_tanh": plain("GELU", "tanh"),
    "softplus_options": plain("Softplus", 2.0, 1.0),
    "hardtanh_bounds": plain("Hardtanh", -0.5, 0.2),
    "prelu_channels": plain("PReLU", 4, shape=LINE),
    "Softmax": plain("Softmax", 0),
    "LogSoftmax": plain("LogSoftmax", 1),
    "Identity": plain("Identity", 7),
    "Linear": plain("Linear", 5, 2),
    "Flatten": plain("Flatten", shape=IMAGE),
    "flatten_middle": plain("Flatten", 1, -2, shape=IMAGE),
    "Unflatten": plain("Unflatten", 1, (2, -1), shape=LINE),
    "Upsample": plain("Upsample", None, 2, "bilinear", shape=IMAGE),
    "Embedding": (lambda nn: nn.Embedding(5, 3, -3), lambda layer, t, x: layer(t(TOKENS))),
    "Conv1d": plain("Conv1d", 4, 6, 3, 2, 1, 2, 2, shape=LINE),
    "Conv2d": plain("Conv2d", 4, 3, (3, 2), (1, 2), (1, 0), shape=IMAGE),
    "conv_same": plain("Conv2d", 4, 2, (2, 3), padding="same", bias=False, shape=IMAGE[1:]),
    "conv_reflect": plain("Conv2d", 4, 2, 3, padding=(2, 1), padding_mode="reflect", shape=IMAGE),
    "conv_circular": plain("Conv1d", 4, 2, 4, padding="same", padding_mode="circular", shape=LINE),
    "conv_replicate": plain("Conv1d", 4, 2, 3, 2, 1, padding_mode="replicate", shape=LINE),
    "ConvTranspose1d": plain("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2, shape=LINE),
    "ConvTranspose2d": plain("ConvTranspose2d", 4, 3, (2, 3), 2, dilation=2, shape=IMAGE),
    "transposed_to_size": (
        lambda nn: nn.ConvTranspose2d(4, 2, 3, 2, 1),
        lambda layer, t, x: layer(x(*IMAGE), output_size=(2, 2, 14, 11)),
    ),
    "MaxPool1d": plain("MaxPool1d", 3, 2, 1, 2, True, shape=LINE),
    "MaxPool2d": plain("MaxPool2d", 2, ceil_mode=True, shape=IMAGE),
    "AvgPool1d": plain("AvgPool1d", 3, 2, 1, False, False, shape=LINE),
    "AvgPool2d": plain("AvgPool2d", 3, 2, 1, True, divisor_override=2, shape=IMAGE),
    "AdaptiveAvgPool1d": plain("AdaptiveAvgPool1d", 4, shape=LINE),
    "AdaptiveAvgPool2d": plain("AdaptiveAvgPool2d", (1, None), shape=IMAGE),
    "AdaptiveMaxPool1d": plain("AdaptiveMaxPool1d", 2, shape=LINE),
    "AdaptiveMaxPool2d": plain("AdaptiveMaxPool2d", 3, shape=IMAGE),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(3, 0.1, 0.3), trained_twice(5, 3)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(4), trained_twice(*IMAGE)),
    "cumulative": (lambda nn: nn.BatchNorm1d(4, momentum=None, affine=False), trained_twice(*LINE)),
    "untracked": (lambda nn: nn.BatchNorm1d(4, track_running_stats=False), trained_twice(*LINE)),
    "LayerNorm": plain("LayerNorm", (4, 9), shape=LINE),
    "layer_norm_no_bias": plain("LayerNorm", 5, bias=False),
    "GroupNorm": plain("GroupNorm", 2, 4, shape=IMAGE),
    "group_norm_no_bias": plain("GroupNorm", 4, 4, bias=False, shape=LINE),
    "RMSNorm": plain("RMSNorm", 5, 0.1),
    **{
        name: (lambda nn, name=name: getattr(nn, name)().eval(), on(*shape))
        for name, shape in (("Dropout", LINE), ("Dropout1d", LINE), ("Dropout2d", IMAGE))
    },
    "RNN": plain("RNN", 3, 4, shape=(5, 2, 3)),
    "rnn_relu": plain("RNN", 3, 4, 2, "relu", False, True, shape=(2, 5, 3)),
    "GRU": (
        lambda nn: nn.GRU(3, 4, 2, bidirectional=True),
        lambda m, t, x: m(x(3, 2, 3), x(4, 2, 4)),
    ),
    "LSTM": plain("LSTM", 3, 4, batch_first=True, shape=(2, 6, 3)),
    "lstm_unbatched": plain("LSTM", 3, 4, 2, batch_first=True, shape=(5, 3)),
    "lstm_projected": (
        lambda nn: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        lambda layer, t, x: layer(x(3, 2, 3), (x(4, 2, 2), x(4, 2, 4))),
    ),
    "RNNCell": plain("RNNCell", 5, 2, nonlinearity="relu"),
    "GRUCell": (lambda nn: nn.GRUCell(3, 4), lambda layer, t, x: layer(x(3), x(4))),
    "LSTMCell": (lambda nn: nn.LSTMCell(3, 4), lambda m, t, x: m(x(2, 3), (x(2, 4), x(2, 4)))),
    "MultiheadAttention": (lambda nn: nn.MultiheadAttention(6, 2), self_attention(4, 2, 6)),
    "attention_masked": (
        lambda nn: nn.MultiheadAttention(6, 3, batch_first=True),
        self_attention(
            2, 4, 6, attn_mask=LATER, key_padding_mask=PADDING, average_attn_weights=False
        ),
    ),
    "attention_causal": (
        lambda nn: nn.MultiheadAttention(6, 2, bias=False),
        self_attention(4, 2, 6, attn_mask=LATER, is_causal=True, need_weights=False),
    ),
    "attention_unbatched": (
        lambda nn: nn.MultiheadAttention(6, 2),
        self_attention(4, 6, attn_mask=normal(2, 4, 4), key_padding_mask=normal(4)),
    ),
    "attention_cross": (
        lambda nn: nn.MultiheadAttention(6, 2),
        lambda m, t, x: m(x(3, 2, 6), x(4, 2, 6), x(4, 2, 6), attn_mask=t(normal(4, 3, 4))),
    ),
    "attention_extended": (
        lambda nn: nn.MultiheadAttention(6, 2, 0.0, True, True, True, 3, 5),
        lambda m, t, x: m(x(3, 2, 6), x(4, 2, 3), x(4, 2, 5), t(PADDING)),
    ),
    "TransformerEncoderLayer": plain("TransformerEncoderLayer", 6, 2, 8, 0.0, shape=(4, 2, 6)),
    "encoder_norm_first": (
        lambda nn: nn.TransformerEncoderLayer(6, 3, 8, 0.0, "gelu", 0.1, True, True, False),
        lambda layer, t, x: layer(x(2, 4, 6), t(LATER), t(PADDING)),
    ),
    "TransformerEncoder": (encoder, lambda m, t, x: m(x(2, 4, 6), t(LATER), is_causal=True)),
    "containers": (nested, on(4, 3)),
    "MSELoss": (lambda nn: nn.MSELoss(), lambda m, t, x: m(x(5, 4), x(5, 4))),
    "L1Loss": (lambda nn: nn.L1Loss(reduction="none"), lambda m, t, x: m(x(5, 4), x(5, 4))),
    "BCELoss": (lambda nn: nn.BCELoss(), lambda m, t, x: m(x(5, 4, at=CHANCES), t(CHANCES[::-1]))),
    "BCEWithLogitsLoss": (
        lambda nn: nn.BCEWithLogitsLoss(reduction="sum"),
        lambda m, t, x: m(x(5, 4), t(CHANCES)),
    ),
    "CrossEntropyLoss": (
        lambda nn: nn.CrossEntropyLoss(label_smoothing=0.1),
        lambda m, t, x: m(x(5, 4), t(LABELS)),
    ),
    "NLLLoss": (
        lambda nn: nn.NLLLoss(nn.Linear(1, 4).bias.detach() * 0 + 1, ignore_index=3),
        lambda m, t, x: (m.load_state_dict({"weight": t(WEIGHT)}), m(x(5, 4), t(LABELS % 4)))[1],
    ),
}
