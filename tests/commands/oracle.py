"""What each opcode must do, in float64 NumPy that shares nothing with the package under test.

A layout lists the operands in wire order. A bare name is a tensor that is read, `y=` one that is
overwritten and `dx+` one that is added to; `[]` marks a tensor list, and `:i`, `:f` and `:b` the
scalars. A formula asks for operands by name and returns a value for each `=` and an increment for
each `+`. Backward opcodes reuse the forward's names, with `g` for the gradient of `y` and `dx` for
that of `x`, which is how `cases.py` wires the two together.
"""

import inspect
import re
import struct
from typing import NamedTuple

import numpy as np

from tests.commands import oracle_layers as layers

FLOOR = float(np.float32(1e-7))
SCALARS = {":i": "<i", ":f": "<f", ":b": "<?"}
CONV = "c_in:i c_out:i kh:i kw:i top:i left:i stride_h:i stride_w:i"
PAD = "top:i bottom:i left:i right:i"
POOL = "size:i stride:i"
BATCH_NORM = "x gamma beta run_mean= run_var= y= mean= rstd= momentum:f eps:f training:b"
NORM_BACKWARD = "g x gamma mean rstd dx+ dgamma+ dbeta+"

TABLE = {
    "load_sample": (2, "x y= row:i", lambda x, row: x[row]),
    "store_sample": (4, "g dx+ row:i", lambda g, dx, row: layers.placed(dx, row, g)),
    "copy": (6, "x y=", lambda x: x),
    "fill": (8, "y= value:f", lambda y, value: np.full_like(y, value)),
    "zero_grad": (10, "y=", lambda y: np.zeros_like(y)),
    "add": (100, "a b y=", lambda a, b: a + b),
    "add_into": (102, "x y+", lambda x: x),
    "add_scalar": (104, "x y= s:f", lambda x, s: x + s),
    "subtract": (106, "a b y=", lambda a, b: a - b),
    "subtract_into": (108, "x y+", lambda x: -x),
    "multiply": (110, "a b y=", lambda a, b: a * b),
    "multiply_backward": (111, "g other dx+", lambda g, other: g * other),
    "divide": (112, "a b y=", lambda a, b: a / b),
    "divide_backward": (113, "a b g da+ db+", lambda a, b, g: (g / b, -g * a / b**2)),
    "exp_elementwise": (114, "x y=", lambda x: np.exp(x)),
    "exp_backward": (115, "g y dx+", lambda g, y: g * y),
    "log_elementwise": (116, "x y=", lambda x: np.log(np.maximum(x, FLOOR))),
    "log_backward": (117, "g x dx+", lambda g, x: g / np.maximum(x, FLOOR)),
    "abs_elementwise": (118, "x y=", lambda x: np.abs(x)),
    "abs_backward": (119, "g x dx+", lambda g, x: g * np.sign(x)),
    "sqrt_elementwise": (120, "x y=", lambda x: np.sqrt(np.maximum(x, FLOOR))),
    "sqrt_backward": (121, "g y dx+", lambda g, y: g / (2 * np.maximum(y, FLOOR))),
    "pow_elementwise": (122, "x y= p:f", lambda x, p: x**p),
    "pow_backward": (123, "g x dx+ p:f", lambda g, x, p: g * p * x ** (p - 1)),
    "clamp_elementwise": (
        124,
        "x y= lo:f hi:f",
        lambda x, lo, hi: np.minimum(hi, np.maximum(lo, x)),
    ),
    "clamp_backward": (125, "g x dx+ lo:f hi:f", lambda g, x, lo, hi: g * (lo <= x) * (x <= hi)),
    "matmul": (200, "a b y= trans_a:b trans_b:b alpha:f beta:f tensor_cores:b", layers.matmul),
    "transpose": (202, "x y=", lambda x: x.T),
    "broadcast_add": (204, "a b y=", layers.broadcast_add),
    "scale_matrix": (206, "x y= s:f", lambda x, s: s * x),
    "scale_matrix_backward": (207, "g dx+ s:f", lambda g, s: s * g),
    "relu": (300, "x y=", lambda x: np.maximum(x, 0)),
    "relu_backward": (301, "x g dx+", lambda x, g: g * (x > 0)),
    "sigmoid": (302, "x y=", lambda x: 1 / (1 + np.exp(-x))),
    "sigmoid_backward": (303, "y g dx+", lambda y, g: g * y * (1 - y)),
    "tanh": (304, "x y=", lambda x: np.tanh(x)),
    "tanh_backward": (305, "y g dx+", lambda y, g: g * (1 - y * y)),
    "gelu_forward": (306, "x y=", lambda x: x * layers.normal_cdf(x)),
    "gelu_backward": (307, "x g dx+", layers.gelu_backward),
    "softmax_forward": (308, "x y=", layers.softmax),
    "softmax_backward": (309, "g y dx+", lambda g, y: y * (g - (g * y).sum(-1, keepdims=True))),
    "mse_loss_forward": (400, "x target y=", lambda x, target: np.mean((x - target) ** 2)),
    "mse_loss_backward": (
        401,
        "g x target dx+",
        lambda g, x, target: g.item() * 2 * (x - target) / x.size,
    ),
    "bce_loss_forward": (402, "x target y=", layers.bce),
    "bce_loss_backward": (403, "g x target dx+", layers.bce_backward),
    "sgd_update": (500, "w+ grad lr:f", lambda grad, lr: -lr * grad),
    "adam_update": (502, "w= grad m= v= lr:f beta1:f beta2:f eps:f step:i decay:f", layers.adam),
    "clip_grad_value": (504, "y= limit:f", lambda y, limit: np.clip(y, -abs(limit), abs(limit))),
    "sum_reduce": (600, "x y=", lambda x: x.sum()),
    "sum_reduce_backward": (601, "g dx+", lambda g, dx: np.full_like(dx, g.item())),
    "sum_reduce_columns": (602, "x y=", lambda x: x.sum(0)),
    "sum_reduce_rows": (604, "x y+", lambda x: x.sum(1)),
    "embedding_forward": (606, "index w y=", layers.embedding),
    "embedding_backward": (607, "g index dw+", lambda g, index, dw: layers.scatter(g, index, dw)),
    "slice_row": (700, "x y= row:i", lambda x, row: x[row]),
    "slice_row_backward": (701, "g dx+ row:i", lambda g, dx, row: layers.placed(dx, row, g)),
    "slice_column": (702, "x y= start:i end:i", lambda x, start, end: x[:, start:end]),
    "slice_column_backward": (
        703,
        "g dx+ start:i end:i",
        lambda g, dx, start, end: layers.placed(dx, np.s_[:, start:end], g),
    ),
    "stack_rows": (704, "parts[] y= axis:i", layers.append),
    "stack_rows_backward": (705, "g dparts[]= axis:i", layers.unstack),
    "concatenate": (
        706,
        "a b y= axis:i",
        lambda a, b, axis: np.hstack([a, b]) if axis else layers.append([a, b]),
    ),
    "concatenate_backward": (707, "g da+ db+ axis:i split:i", layers.concatenate_backward),
    "pad2d": (
        708,
        f"x y= {PAD}",
        lambda x, y, top, left: layers.placed(y, layers.interior(x, top, left), x),
    ),
    "pad2d_backward": (
        709,
        f"g dx+ {PAD}",
        lambda g, dx, top, left: g[layers.interior(dx, top, left)],
    ),
    "conv2d_forward": (800, "x w y=", lambda x, w, y: layers.conv(x, w, 0, y, 1, 1, *w.shape)),
    "conv2d_backward_input": (
        801,
        "g w dx+",
        lambda g, w, dx: layers.conv_input(g, w, dx, 1, 1, *w.shape),
    ),
    "conv2d_backward_kernel": (
        803,
        "x g dw+",
        lambda x, g, dw: layers.conv_weight(x, g, 1, 1, *dw.shape)[0],
    ),
    "conv2d_multi_forward": (804, f"x w bias y= {CONV}", layers.conv),
    "conv2d_multi_backward_input": (805, f"g w dx+ {CONV}", layers.conv_input),
    "conv2d_multi_backward_weight": (807, f"x g dw+ dbias+ {CONV}", layers.conv_weight),
    "im2col": (808, "x y= kh:i kw:i", lambda x, kh, kw: x.flat[layers.patches(x, kh, kw)]),
    "col2im": (
        809,
        "g dx+ kh:i kw:i",
        lambda g, dx, kh, kw: layers.scatter(g, layers.patches(dx, kh, kw), dx.ravel()),
    ),
    "max_pool_1d_forward": (810, f"x y= index= {POOL}", layers.max_pool),
    "max_pool_1d_backward": (811, "g index dx+", lambda g, index, dx: layers.scatter(g, index, dx)),
    "max_pool_2d_forward": (812, f"x y= index= {POOL}", layers.max_pool),
    "max_pool_2d_backward": (
        813,
        "g index dx+",
        lambda g, index, dx: layers.scatter(g, index, dx.ravel()),
    ),
    "avg_pool_2d_forward": (
        814,
        f"x y= {POOL}",
        lambda x, size, stride: x.flat[layers.windows(x, (size, size), stride)].mean(1),
    ),
    "avg_pool_2d_backward": (815, f"g dx+ {POOL}", layers.avg_pool_backward),
    "global_avg_pool_forward": (816, "x y=", lambda x: x.mean(0)),
    "global_avg_pool_backward": (817, "g dx+", lambda g, dx: np.tile(g / len(dx), (len(dx), 1))),
    "batch_norm_1d_forward": (820, BATCH_NORM, layers.batch_norm),
    "batch_norm_1d_backward": (821, NORM_BACKWARD, layers.batch_norm_backward),
    "batch_norm_2d_forward": (822, BATCH_NORM, layers.batch_norm),
    "batch_norm_2d_backward": (823, NORM_BACKWARD, layers.batch_norm_backward),
    "layer_norm_forward": (824, "x gamma beta y= mean= rstd= eps:f", layers.layer_norm),
    "layer_norm_backward": (825, NORM_BACKWARD, layers.layer_norm_backward),
    "dropout_forward": (826, "x y= mask= rate:f seed:i", layers.dropout),
    "dropout_backward": (827, "g mask dx+", lambda g, mask: g * mask),
    "markov_count": (900, "x counts+ order:i states:i", layers.markov_count),
    "markov_normalize": (902, "counts y= histories:i states:i", layers.markov_normalize),
    "markov_predict": (904, "x table y= order:i states:i", layers.markov_predict),
    "matmul_bias_relu_forward": (1200, "x w bias y= pre=", layers.matmul_bias_relu),
    "rms_norm_forward": (2000, "x w y= rstd= eps:f plus_one:b", layers.rms_norm),
    "rms_norm_backward": (2001, "g x w rstd dx+ dw+ plus_one:b", layers.rms_norm_backward),
    "causal_mask_forward": (
        2002,
        "x y= batch:i heads:i seq:i",
        lambda x, seq: layers.causal(x, seq, -10000),
    ),
    "causal_mask_backward": (
        2003,
        "g dx+ batch:i heads:i seq:i",
        lambda g, seq: layers.causal(g, seq, 0),
    ),
    "rope_forward": (2004, "x cos sin y= batch:i seq:i heads:i dim:i", layers.rotate),
    "rope_backward": (
        2005,
        "g cos sin dx+ batch:i seq:i heads:i dim:i",
        lambda g, cos, sin: layers.rotate(g, cos, -sin),
    ),
    "cross_entropy_forward": (2006, "x target y=", layers.cross_entropy),
    "cross_entropy_backward": (2007, "g x target dx+", layers.cross_entropy_backward),
    "argmax_forward": (2008, "x y=", lambda x: x.argmax(1)),
}


class Field(NamedTuple):
    name: str
    kind: str
    effect: str


def parse(layout):
    pattern = r"(\w+)(:[ifb]|\[\]|)([=+]?)"
    return [Field(*re.fullmatch(pattern, word).groups()) for word in layout.split()]


CODES = {opcode: code for opcode, (code, _, _) in TABLE.items()}
FIELDS = {opcode: parse(layout) for opcode, (_, layout, _) in TABLE.items()}


class Command(NamedTuple):
    """An opcode with its operands by field: tensor names, lists of them, None and scalars."""

    opcode: str
    operands: dict

    def names(self, effects=("", "=", "+")):
        found = []
        for name, kind, effect in FIELDS[self.opcode]:
            if kind not in SCALARS and effect in effects:
                found += self.operands[name] if kind else [self.operands[name]]
        return [name for name in found if name is not None]


def pack_name(name):
    data = (name or "").encode()
    return struct.pack("<H", len(data)) + data


def pack(command):
    data = struct.pack("<i", CODES[command.opcode])
    for name, kind, _ in FIELDS[command.opcode]:
        value = command.operands[name]
        if kind in SCALARS:
            data += struct.pack(SCALARS[kind], value)
        elif kind == "[]":
            data += struct.pack("<i", len(value)) + b"".join(map(pack_name, value))
        else:
            data += pack_name(value)
    return data


def read(kind, value, tensors):
    if kind == "[]":
        return [tensors[name] for name in value]
    if kind == ":f":
        return float(np.float32(value))
    return value if kind or value is None else tensors[value]


def evaluate(commands, tensors):
    """Return every tensor's value after the commands have run."""
    tensors = {name: np.asarray(value, np.float64) for name, value in tensors.items()}
    for opcode, operands in commands:
        formula, fields = TABLE[opcode][2], FIELDS[opcode]
        given = {name: read(kind, operands[name], tensors) for name, kind, _ in fields}
        with np.errstate(divide="ignore"):
            results = formula(*(given[name] for name in inspect.signature(formula).parameters))
        results = results if isinstance(results, tuple) else (results,)
        written = [field for field in fields if field.effect]
        for (field, kind, effect), result in zip(written, results, strict=True):
            names, values = (operands[field], result) if kind else ([operands[field]], [result])
            for name, value in zip(names, values, strict=True):
                if name is not None:
                    value = np.asarray(value, np.float64).reshape(tensors[name].shape)
                    tensors[name] = tensors[name] + value if effect == "+" else value
    return tensors
