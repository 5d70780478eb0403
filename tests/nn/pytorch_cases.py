"""Calls that are written identically in PyTorch and Polytape: `case(F, t, x)`.

`t` makes a constant of an array, and `x(*shape)` a seeded tensor whose gradient is checked too.
"""

import random

import numpy as np

from tests.support import normal

LABELS = np.array([0, 3, -100, 1, 3])
WEIGHT = np.array([0.5, 1, 2, 3])
CHANCES = np.abs(normal(5, 4).astype(float)) / np.abs(normal(5, 4)).sum(1, keepdims=True)
MASK = np.array([[True, False, True, True, False], [False] * 5, [True] * 5])
TIES = np.array([[[1, 1, 0, 0], [1, 0, 0, 0], [2, 2, 5, 5], [2, 2, 5, 6.0]]])


def running_statistics(F, t, x):
    mean, var = t(np.zeros(3)), t(np.ones(3))
    y = F.batch_norm(x(4, 3, 2, 5) * 2 + 1, mean, var, x(3), x(3), True, 0.3)
    return y, mean, var


CASES = {
    "cross_entropy": lambda F, t, x: F.cross_entropy(x(5, 4), t(LABELS)),
    "weighted": lambda F, t, x: F.cross_entropy(x(5, 4), t(LABELS), t(WEIGHT), label_smoothing=0.2),
    "unreduced": lambda F, t, x: F.cross_entropy(x(5, 4), t(LABELS), reduction="none"),
    "soft": lambda F, t, x: F.cross_entropy(x(5, 4), t(CHANCES), t(WEIGHT), label_smoothing=0.1),
    "spatial": lambda F, t, x: F.cross_entropy(x(2, 5, 2), t(np.array([[0, 4], [2, 1]]))),
    "unbatched": lambda F, t, x: F.cross_entropy(x(4), t(np.array(2)), reduction="sum"),
    "mse": lambda F, t, x: F.mse_loss(x(5, 4), x(5, 4)),
    "l1": lambda F, t, x: F.l1_loss(x(5, 4), x(5, 4), reduction="sum"),
    "bce": lambda F, t, x: F.binary_cross_entropy(
        F.sigmoid(x(5, 4)), F.sigmoid(x(5, 4)), t(WEIGHT)
    ),
    "bce_certain": lambda F, t, x: F.binary_cross_entropy(
        t(np.array([0, 1, 0, 1.0])), t(np.array([0, 0, 1, 1.0])), reduction="none"
    ),
    "bce_logits": lambda F, t, x: F.binary_cross_entropy_with_logits(
        x(5, 4) * 30, F.sigmoid(x(5, 4)), t(CHANCES), pos_weight=t(WEIGHT)
    ),
    "bce_logits_at_0": lambda F, t, x: F.binary_cross_entropy_with_logits(
        x(4, at=0), t(WEIGHT / 3)
    ),
    "linear": lambda F, t, x: F.linear(x(2, 5, 4), x(3, 4), x(3)),
    "layer_norm": lambda F, t, x: F.layer_norm(x(2, 5, 4), (5, 4), x(5, 4), x(5, 4)),
    "rms_norm": lambda F, t, x: (F.rms_norm(x(5, 4), (4,), x(4), 0.1), F.rms_norm(x(4), (4,))),
    "group_norm": lambda F, t, x: F.group_norm(x(2, 6, 3, 2), 3, x(6), x(6)),
    "batch_norm_training": running_statistics,
    "batch_norm_untracked": lambda F, t, x: F.batch_norm(x(5, 4), None, None, training=True),
    "batch_norm": lambda F, t, x: F.batch_norm(x(5, 4, 2), t(-WEIGHT), t(WEIGHT), x(4), x(4)),
    "softmax": lambda F, t, x: (F.softmax(x(5, 4, 2), 0), F.log_softmax(x(5, 4, 2), 1)),
    "gelu_tanh": lambda F, t, x: F.gelu(x(20) * 3, approximate="tanh"),
    "options": lambda F, t, x: (
        F.softplus(x(20) * 3, 2, 4),
        F.leaky_relu(x(9), 0.3),
        F.elu(x(9), 2),
        F.hardtanh(x(9), -0.5, 2),
    ),
    "embedding": lambda F, t, x: F.embedding(t(np.array([[1, 4, 1], [0, 3, 4]])), x(5, 3), -2),
    "max_pool_ties": lambda F, t, x: F.max_pool2d(x(1, 4, 4, at=TIES), 2, 1, return_indices=True),
    "adaptive_ties": lambda F, t, x: F.adaptive_max_pool2d(x(1, 4, 4, at=TIES), 3),
    "adaptive_none": lambda F, t, x: F.adaptive_avg_pool2d(x(3, 5, 6), (None, 4)),
    "conv_same": lambda F, t, x: F.conv2d(x(3, 5, 6), x(2, 3, 2, 4), None, 1, "same", (3, 1)),
    "conv_valid": lambda F, t, x: F.conv1d(x(3, 5), x(2, 3, 2), x(2), padding="valid"),
    "crop_and_wrap": lambda F, t, x: F.pad(x(1, 2, 4), (2, -1), "circular"),
    "crop_and_reflect": lambda F, t, x: F.pad(x(1, 2, 4), (2, -1), "reflect"),
    "crop": lambda F, t, x: F.pad(x(3, 5), (-1, 2, 1, -2), value=7.0),
    "attention": lambda F, t, x: F.scaled_dot_product_attention(x(2, 3, 4), x(2, 5, 4), x(2, 5, 6)),
    "attention_mask": lambda F, t, x: F.scaled_dot_product_attention(
        x(2, 3, 4), x(2, 5, 4), x(2, 5, 6), t(MASK), scale=0.7
    ),
    "attention_bias": lambda F, t, x: F.scaled_dot_product_attention(
        x(2, 2, 3, 4), x(2, 1, 5, 4), x(2, 1, 5, 4), x(2, 1, 5)
    ),
    "attention_grouped": lambda F, t, x: F.scaled_dot_product_attention(
        x(2, 6, 3, 4), x(2, 2, 5, 4), x(2, 3, 5, 4), is_causal=True, enable_gqa=True
    ),
}
ACTIVATIONS = (
    "relu relu6 leaky_relu elu gelu silu mish sigmoid logsigmoid tanh softplus hardtanh "
    "hardsigmoid hardswish"
)
for name in ACTIVATIONS.split():
    CASES[name] = lambda F, t, x, name=name: getattr(F, name)(x(40) * 4)
for mode in ("constant", "reflect", "replicate", "circular"):
    CASES[f"pad_{mode}"] = lambda F, t, x, mode=mode: F.pad(x(2, 3, 4, 5), (1, 3, 2, 0), mode)


def geometry(rng):
    """Draw a rank, a spatial size, and a kernel, stride, padding and dilation that fit it."""
    rank = rng.choice([1, 2])
    kernel, stride, dilation = (tuple(rng.randint(1, n) for _ in range(rank)) for n in (4, 3, 2))
    plane = tuple((k - 1) * d + rng.randint(1, 6) for k, d in zip(kernel, dilation, strict=True))
    return rank, plane, kernel, stride, tuple(rng.randint(0, k // 2) for k in kernel), dilation


def convolutions(rng, F, x):
    (rank, plane, kernel, stride, padding, dilation), groups = geometry(rng), rng.randint(1, 3)
    extra = tuple(rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    images, weight = x(2, 2 * groups, *plane), x(3 * groups, 2, *kernel)
    y = getattr(F, f"conv{rank}d")(images, weight, x(3 * groups), stride, padding, dilation, groups)
    back = getattr(F, f"conv_transpose{rank}d")
    return y, back(y, weight, x(2 * groups), stride, padding, extra, groups, dilation)


def pools(rng, F, x):
    rank, plane, kernel, stride, padding, dilation = geometry(rng)
    images, ceil, sizes = x(2, 2, *plane), rng.random() < 0.6, [rng.randint(1, 6) for _ in plane]
    return (
        *getattr(F, f"max_pool{rank}d")(images, kernel, stride, padding, dilation, ceil, True),
        getattr(F, f"avg_pool{rank}d")(images, kernel, stride, padding, ceil, rng.random() < 0.5),
        getattr(F, f"adaptive_avg_pool{rank}d")(images, sizes),
        getattr(F, f"adaptive_max_pool{rank}d")(images, sizes),
    )


def folds(rng, F, x):
    _, plane, kernel, stride, padding, dilation = (
        n if isinstance(n, int) else (n * 2)[:2] for n in geometry(rng)
    )
    columns = F.unfold(x(2, 3, *plane), kernel, dilation, padding, stride)
    return columns, F.fold(columns * columns, plane, kernel, dilation, padding, stride)


def resizes(rng, F, x):
    rank, plane, *_ = geometry(rng)
    images, linear = x(1, 2, *plane), ("linear", "bilinear")[rank - 1]
    target = rng.choice(
        [{"size": [rng.randint(1, 12) for _ in plane]}, {"scale_factor": rng.choice([1.3, 2, 2.5])}]
    )
    return (
        *(F.interpolate(images, mode=mode, **target) for mode in ("nearest", "nearest-exact")),
        *(F.interpolate(images, mode=linear, align_corners=c, **target) for c in (False, True)),
    )


def sweep(count):
    return {
        f"{family.__name__}{seed}": lambda F, t, x, f=family, s=seed: f(random.Random(s), F, x)
        for family in (convolutions, pools, folds, resizes)
        for seed in range(count)
    }


CASES |= sweep(16)
