"""The oracle's longer formulas, as plain NumPy loops. `oracle.py` maps the opcodes to them."""

import math

import numpy as np

WORD = 0xFFFFFFFF


def position(value, size):
    """Return a float as an index, or None if it is outside [0, size)."""
    return int(value) if 0 <= value < size else None


def placed(like, where, values):
    whole = np.zeros_like(like)
    whole[where] = values.reshape(np.shape(whole[where]))
    return whole


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def gelu_backward(x, g):
    return g * (normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def matmul(a, b, y, trans_a, trans_b, alpha, beta):
    b = b.reshape(len(b), -1)
    product = alpha * (a.T if trans_a else a) @ (b.T if trans_b else b)
    return product.reshape(y.shape) + (beta * y if beta else 0)


def broadcast_add(a, b):
    rows, columns = a.shape
    if b.size == 1 or b.shape in [(columns,), (1, columns)]:
        return a + b.reshape(1, -1)
    return a + b.reshape(rows, 1)


def matmul_bias_relu(x, w, bias):
    pre = x @ w + bias
    return np.maximum(pre, 0), pre


def probability(x):
    return np.clip(x, float(np.float32(1e-9)), float(np.float32(0.999999)))


def bce(x, target):
    p = probability(x)
    return -np.mean(target * np.log(p) + (1 - target) * np.log(1 - p))


def bce_backward(g, x, target):
    p = probability(x)
    return g.item() * (p - target) / (p * (1 - p)) / p.size


def cross_entropy(x, target):
    losses = np.full(len(x), np.nan)
    for i, row in enumerate(x):
        if (label := position(target[i], len(row))) is not None:
            losses[i] = np.logaddexp.reduce(row) - row[label]
    return losses


def cross_entropy_backward(g, x, target):
    return g[:, None] * (softmax(x) - np.eye(x.shape[1])[target.astype(int)])


def adam(w, grad, m, v, lr, beta1, beta2, eps, step, decay):
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad**2
    w = w - lr * (m / (1 - beta1**step)) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return w - lr * decay * w, m, v


def embedding(index, w):
    rows = [position(value, len(w)) for value in index.flat]
    return np.array([np.zeros(w.shape[1]) if row is None else w[row] for row in rows])


def scatter(g, index, like):
    total = np.zeros_like(like)
    for value, part in zip(index.flat, g.reshape(index.size, *like.shape[1:]), strict=True):
        if (row := position(value, len(like))) is not None:
            total[row] += part
    return total


def append(parts):
    return np.concatenate([part.ravel() for part in parts])


def unstack(g, dparts):
    return np.split(g.ravel(), np.cumsum([part.size for part in dparts])[:-1])


def concatenate_backward(g, axis, split):
    return tuple(np.split(g if axis else g.ravel(), [split], axis))


def interior(x, top, left):
    return np.s_[top : top + x.shape[0], left : left + x.shape[1]]


def planes(x):
    return x.reshape(-1, *x.shape[-2:])


def taps(x, y, kh, kw, top=0, left=0, stride_h=1, stride_w=1):
    """The (output, weight, input) indices of each product that falls inside the image."""
    channels, height, width = planes(x).shape
    for o, i, j, c, u, v in np.ndindex(*planes(y).shape, channels, kh, kw):
        row, column = i * stride_h + u - top, j * stride_w + v - left
        if 0 <= row < height and 0 <= column < width:
            yield (o, i, j), (o, c, u, v), (c, row, column)


def conv(x, w, bias, y, c_in, c_out, kh, kw, top=0, left=0, stride_h=1, stride_w=1):
    w = w.reshape(c_out, c_in, kh, kw)
    total = np.zeros_like(planes(y)) + np.reshape(bias, (c_out, 1, 1))
    for out, weight, cell in taps(x, y, kh, kw, top, left, stride_h, stride_w):
        total[out] += w[weight] * planes(x)[cell]
    return total


def conv_input(g, w, dx, c_in, c_out, kh, kw, top=0, left=0, stride_h=1, stride_w=1):
    w = w.reshape(c_out, c_in, kh, kw)
    total = np.zeros_like(planes(dx))
    for out, weight, cell in taps(dx, g, kh, kw, top, left, stride_h, stride_w):
        total[cell] += w[weight] * planes(g)[out]
    return total


def conv_weight(x, g, c_in, c_out, kh, kw, top=0, left=0, stride_h=1, stride_w=1):
    total = np.zeros((c_out, c_in, kh, kw))
    for out, weight, cell in taps(x, g, kh, kw, top, left, stride_h, stride_w):
        total[weight] += planes(x)[cell] * planes(g)[out]
    return total, planes(g).sum((1, 2))


def windows(x, sizes, stride):
    """For each window, in row-major order, the flat positions of its cells."""
    flat = np.arange(x.size).reshape(x.shape)
    counts = [(length - size) // stride + 1 for length, size in zip(x.shape, sizes, strict=True)]
    found = []
    for corner in np.ndindex(*counts):
        spans = (slice(i * stride, i * stride + n) for i, n in zip(corner, sizes, strict=True))
        found.append(flat[tuple(spans)].ravel())
    return np.array(found)


def patches(x, kh, kw):
    return windows(planes(x), (len(planes(x)), kh, kw), 1).T


def max_pool(x, size, stride):
    winners = [cells[x.flat[cells].argmax()] for cells in windows(x, [size] * x.ndim, stride)]
    return x.flat[winners], np.array(winners)


def avg_pool_backward(g, dx, size, stride):
    shares = np.repeat(g.ravel(), size**2) / size**2
    return scatter(shares, windows(dx, (size, size), stride), dx.ravel())


def standard_backward(g, xhat, rstd):
    """The VJP of (x - mean) * rstd, where both statistics are over the last axis of x."""
    return rstd * (g - g.mean(-1, keepdims=True) - xhat * (g * xhat).mean(-1, keepdims=True))


def by_channel(x):
    """Reshape [F], [N, F] or [C, H, W] to one row for each channel."""
    return x.T if x.ndim == 2 else x.reshape(len(x), -1)


def batch_norm(x, gamma, beta, run_mean, run_var, momentum, eps, training):
    rows = by_channel(x)
    if training:
        run_mean = momentum * run_mean + (1 - momentum) * rows.mean(1)
        run_var = momentum * run_var + (1 - momentum) * rows.var(1)
    mean, var = (rows.mean(1), rows.var(1)) if training and x.ndim > 1 else (run_mean, run_var)
    rstd = 1 / np.sqrt(var + eps)
    y = (rows - mean[:, None]) * (rstd * gamma)[:, None] + beta[:, None]
    return run_mean, run_var, y.T if x.ndim == 2 else y, mean, rstd


def batch_norm_backward(g, x, gamma, mean, rstd):
    g, xhat = by_channel(g), (by_channel(x) - mean[:, None]) * rstd[:, None]
    if x.ndim == 1:
        dx = g * (gamma * rstd)[:, None]
    else:
        dx = standard_backward(g * gamma[:, None], xhat, rstd[:, None])
    return dx.T if x.ndim == 2 else dx, (g * xhat).sum(1), g.sum(1)


def layer_norm(x, gamma, beta, eps):
    mean, rstd = x.mean(1), 1 / np.sqrt(x.var(1) + eps)
    return (x - mean[:, None]) * rstd[:, None] * gamma + beta, mean, rstd


def layer_norm_backward(g, x, gamma, mean, rstd):
    xhat = (x - mean[:, None]) * rstd[:, None]
    return standard_backward(g * gamma, xhat, rstd[:, None]), (g * xhat).sum(0), g.sum(0)


def rms_scale(w, plus_one):
    return 1 if w is None else w + plus_one


def rms_norm(x, w, eps, plus_one):
    rstd = 1 / np.sqrt((x * x).mean(1) + eps)
    return x * rstd[:, None] * rms_scale(w, plus_one), rstd


def rms_norm_backward(g, x, w, rstd, plus_one):
    xhat, scaled = x * rstd[:, None], g * rms_scale(w, plus_one)
    dx = rstd[:, None] * (scaled - xhat * (scaled * xhat).mean(1, keepdims=True))
    return dx, (g * xhat).sum(0)


def threefry(key, block):
    """Threefry-2x32 with 20 rounds, on Python's integers."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = (block[0] + keys[0]) & WORD, (block[1] + keys[1]) & WORD
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = (a + b) & WORD
            b = ((b << bits | b >> (32 - bits)) & WORD) ^ a
        a, b = (a + keys[group % 3]) & WORD, (b + keys[(group + 1) % 3] + group) & WORD
    return a, b


def dropout(x, rate, seed):
    key = (seed & WORD, (seed >> 32) & WORD)
    draws = [(threefry(key, (i, 0))[0] >> 8) / 2**24 for i in range(x.size)]
    mask = np.reshape([1 / (1 - rate) if draw >= rate else 0 for draw in draws], x.shape)
    return x * mask, mask


def encode(window, states):
    """A run of states as one number in base `states`, or None if any is out of range."""
    digits = [position(value, states) for value in window]
    return None if None in digits else np.ravel_multi_index(digits, [states] * len(digits))


def markov_count(x, order, states):
    counts = np.zeros(states ** (order + 1))
    for start in range(len(x) - order):
        if (cell := encode(x[start : start + order + 1], states)) is not None:
            counts[cell] += 1
    return counts


def markov_normalize(counts, states):
    return np.array([row / row.sum() if row.sum() else [1 / states] * states for row in counts])


def markov_predict(x, table, states):
    rows = [encode(history, states) for history in x]
    return np.array([[np.nan] * states if row is None else table[row] for row in rows])


def causal(x, seq, masked):
    return np.where(np.tri(seq, dtype=bool), x.reshape(-1, seq, seq), masked)


def rotate(x, cos, sin):
    y, half = np.empty_like(x), x.shape[-1] // 2
    for n, s, h, i in np.ndindex(*x.shape[:3], half):
        turned = complex(x[n, s, h, i], x[n, s, h, i + half]) * complex(cos[s, i], sin[s, i])
        y[n, s, h, i], y[n, s, h, i + half] = turned.real, turned.imag
    return y
