"""Small inputs for every opcode, with operands by position in wire order.

A tensor is given as an array, as a shape (filled with noise, outputs too), as None, or as the name
of an earlier field, which makes the two one tensor. `case` makes one case. `pair` makes one of the
forward opcode and one of its backward opcodes, which read what the oracle's forward saved.
"""

import zlib
from typing import NamedTuple

import numpy as np

from tests.commands.oracle import FIELDS, SCALARS, Command, evaluate
from tests.support import normal

NAN = np.nan
M = (3, 5)

# A backward opcode takes the fields that its layout names, unless others are listed here.
BACKWARDS = {
    "load_sample": ["store_sample"],
    "add": ["add_into g da", "add_into g db"],
    "subtract": ["add_into g da", "subtract_into g db"],
    "multiply": ["multiply_backward g b da", "multiply_backward g a db"],
    "transpose": ["transpose g scratch", "add_into scratch dx"],
    "conv2d_forward": ["conv2d_backward_input", "conv2d_backward_kernel"],
    "conv2d_multi_forward": ["conv2d_multi_backward_input", "conv2d_multi_backward_weight"],
    "im2col": ["col2im"],
}


class Case(NamedTuple):
    label: str
    commands: list
    tensors: dict


class Pair(NamedTuple):
    """A forward and a backward case. `gradients` maps each input to its gradient.

    The function is not differentiable at the first `kinks` elements.
    """

    forward: Case
    backward: Case
    gradients: dict
    kinks: int


def noise(name, shape):
    return normal(*shape, seed=zlib.crc32(name.encode()))


def bind(label, fields, values, operands, tensors):
    """Add each value to `operands`, and each new tensor to `tensors`."""

    def tensor(name, value):
        name = f"{label}/{name}"
        tensors[name] = noise(name, value) if isinstance(value, tuple) else np.float32(value)
        return name

    for (name, kind, _), value in zip(fields, values, strict=True):
        if kind in SCALARS or value is None:
            operands[name] = value
        elif kind == "[]":
            operands[name] = [tensor(f"{name}{i}", part) for i, part in enumerate(value)]
        else:
            operands[name] = operands[value] if isinstance(value, str) else tensor(name, value)


def case(title, *values):
    opcode, operands, tensors = title.partition(":")[0], {}, {}
    bind(title, FIELDS[opcode], values, operands, tensors)
    return Case(title, [Command(opcode, operands)], tensors)


def pair(title, *values, kinks=0, **extra):
    """`extra` gives the backward's operands that do not follow from the forward's."""
    forward = case(title, *values)
    opcode, operands = forward.commands[0]
    tensors = evaluate(forward.commands, forward.tensors)
    known, gradients, commands = dict(operands), {}, []
    extra["g"] = tensors[operands["y"]].shape
    fields = [(name, ":i" if isinstance(value, int) else "", "") for name, value in extra.items()]
    bind(title, fields, extra.values(), known, tensors)

    def gradient(name):
        if isinstance(name, list):
            return [gradient(part) for part in name]
        if name is not None:
            gradients[name] = f"{name}.grad"
            tensors[gradients[name]] = noise(gradients[name], tensors[name].shape)
        return gradients.get(name)

    stem = opcode.removesuffix("_forward").removesuffix("_elementwise")
    for line in BACKWARDS.get(opcode, [f"{stem}_backward"]):
        backward, *sources = line.split()
        names = [field.name for field in FIELDS[backward]]
        found = [known[s] if s in known else gradient(known[s[1:]]) for s in sources or names]
        commands.append(Command(backward, dict(zip(names, found, strict=True))))
    used = {name: np.float32(tensors[name]) for command in commands for name in command.names()}
    return Pair(forward, Case(f"backward of {title}", commands, used), gradients, kinks)


def starting(*values, rest=None):
    """Return a matrix that starts with the given elements."""
    array = normal(*M) if rest is None else rest
    array.flat[: len(values)] = values
    return array


def positive(*shape):
    return abs(normal(*shape, seed=1)) + 0.5


def fractions(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape)


def quarters(*shape):
    """Return multiples of 1/4, which TF32 represents exactly."""
    return np.round(4 * normal(*shape)) / 4


def batch_norm(shape, features, training):
    f = (features,)
    return 2 * normal(*shape) + 1, f, f, f, positive(*f), shape, f, f, 0.8, 0.01, training


ARITHMETIC = [
    pair("load_sample", M, (5,), 2),
    case("copy: to another shape", M, (5, 3)),
    case("copy: onto itself", M, "x"),
    case("fill: over NaN", starting(NAN), -2.7),
    case("zero_grad: over NaN and infinity", starting(NAN, np.inf)),
    pair("add", M, M, M),
    case("add: one tensor throughout", M, "a", "a"),
    case("add_into: itself", M, "x"),
    case("add_scalar", M, M, -1.3),
    pair("subtract", M, M, M),
    case("subtract: into the second operand", M, M, "b"),
    pair("multiply", M, M, M),
    pair("multiply: a square", M, "a", M),
    pair("divide", M, positive(*M) * np.sign(normal(*M)), M),
    case("divide: by zero and nearly zero", [1, -2, 3], [0, 0, 1e-12], (3,)),
    case("divide_backward: one tensor for both gradients", M, positive(*M), M, M, "da"),
    case("divide_backward: into the incoming gradient", M, positive(*M), M, "g", M),
]

FUNCTIONS = [
    pair("exp_elementwise", M, M),
    pair("log_elementwise", starting(0, -1, 1e-9, 3e-7, rest=positive(*M)), M, kinks=4),
    pair("abs_elementwise", starting(0, -0.0), M, kinks=2),
    pair("sqrt_elementwise", starting(0, -1, 1e-9, 3e-7, rest=positive(*M)), M, kinks=4),
    case("sqrt_backward: below the floor", (3,), [0, -1, 1e-9], (3,)),
    pair("pow_elementwise: fractional power", positive(*M), M, -1.7),
    pair("pow_elementwise: odd power of negatives and zero", starting(0, -2), M, 3.0),
    pair("clamp_elementwise", starting(-0.3, 0.7, -0.31, 0.71, 0.2), M, -0.3, 0.7, kinks=2),
    case("clamp_elementwise: crossed bounds", M, M, 0.5, -0.5),
    pair("relu", starting(0, -0.0), M, kinks=2),
    pair("sigmoid", starting(-100, 100), M),
    pair("tanh", starting(-100, 100), M),
    pair("gelu_forward", starting(-20, 20, 0, -2.7, 2.7), M),
    pair("softmax_forward: rows with large logits", starting(200, 199, -200), M),
    pair("softmax_forward: a vector", (7,), (7,)),
    case("softmax_forward: in place", M, "x"),
]

MATRICES = [
    case(
        "matmul: beta 0 ignores NaN", M, (5, 7), np.full((3, 7), NAN), False, False, 1.5, 0.0, False
    ),
    case("matmul: A transposed", (5, 3), (5, 7), (3, 7), True, False, 1.0, 1.0, False),
    case("matmul: B transposed", M, (7, 5), (3, 7), False, True, -0.7, 0.3, False),
    case("matmul: both transposed", (5, 3), (7, 5), (3, 7), True, True, 1.0, 0.0, False),
    case("matmul: by a vector", M, (5,), (3,), False, False, 1.0, 0.0, False),
    case("matmul: A transposed by a vector", M, (3,), (5,), True, False, 2.0, 1.0, False),
    case("matmul: by a transposed vector", (3, 1), (5,), M, False, True, 1.0, 1.0, False),
    case(
        "matmul: tensor cores", quarters(*M), quarters(5, 7), (3, 7), False, False, 1.0, 0.0, True
    ),
    case("matmul: into A", M, (5, 5), "a", False, False, 1.0, 0.5, False),
    pair("transpose", M, (5, 3), scratch=M),
    case("transpose: in place", (3, 3), "x"),
    case("broadcast_add: one element", M, (1,), M),
    case("broadcast_add: [N]", M, (5,), M),
    case("broadcast_add: [1, N]", M, (1, 5), M),
    case("broadcast_add: [M, 1]", M, (3, 1), M),
    case("broadcast_add: [M]", M, (3,), M),
    case("broadcast_add: [1, M]", M, (1, 3), M),
    case("broadcast_add: square and [N]", (3, 3), (3,), (3, 3)),
    case("broadcast_add: square and [M, 1]", (3, 3), (3, 1), (3, 3)),
    pair("scale_matrix", (2, 3, 5), (2, 3, 5), -0.3),
    case("matmul_bias_relu_forward", M, (5, 7), (7,), (3, 7), (3, 7)),
]

TRAINING = [
    pair("mse_loss_forward", M, M, (1,)),
    pair("bce_loss_forward: soft targets", fractions(*M), fractions(*M, seed=1), ()),
    pair(
        "bce_loss_forward: clamped", [0, 0, 1, 1, -1, 2, 0.3], [1, 0, 1, 0, 1, 0, 1], (1,), kinks=6
    ),
    pair("cross_entropy_forward", starting(100, 99, -100), [1, 4.9, 0.5], (3,)),
    case("cross_entropy_forward: targets out of range", (5, 3), [-1, 3, NAN, 2, 2**32], (5,)),
    case("sgd_update", M, M, 0.1),
    case("adam_update: first step", M, M, np.zeros(M), np.zeros(M), 0.1, 0.9, 0.999, 1e-8, 1, 0.0),
    case("adam_update: with decay", M, M, M, positive(*M), 0.3, 0.8, 0.95, 0.1, 7, 0.4),
    case("clip_grad_value", starting(0.6, -0.6), 0.6),
    case("clip_grad_value: negative limit", M, -0.6),
    pair("dropout_forward", (5, 7), (5, 7), (5, 7), 0.3, 12345),
    case("dropout_forward: negative seed, in place", (5, 7), "x", (5, 7), 0.5, -7),
    case("dropout_forward: rate 0", M, M, M, 0.0, 1),
]

INDEXING = [
    pair("sum_reduce", (2, 3, 5), (1,)),
    case("sum_reduce_columns", M, (5,)),
    case("sum_reduce_rows", M, (3,)),
    pair("embedding_forward: repeated, fractional", [[4, 0.9, 4.5], [2, 4, 1]], (5, 3), (2, 3, 3)),
    pair("embedding_forward: out of range", [-1, 5, NAN, 3, 2**32, -5, np.inf], (5, 3), (7, 3)),
    pair("slice_row: rank 3", (3, 2, 5), (2, 5), 1),
    case("slice_row: of a vector", (5,), (1,), 4),
    pair("slice_column", (3, 7), (3, 3), 2, 5),
    pair("stack_rows", [(5,), (5,), (5,)], M, 0),
    pair("stack_rows: uneven parts, axis 1", [(2, 3), (1, 3), (2, 3)], (5, 3), 1),
    pair("concatenate: axis 0", (1, 3, 5), (2, 3, 5), (3, 3, 5), 0, split=15),
    pair("concatenate: axis 1", (3, 2), M, (3, 7), 1, split=2),
    pair("concatenate: with itself", M, "a", (3, 10), 1, split=5),
    pair("pad2d", M, (6, 8), 1, 2, 3, 0),
    pair("pad2d: the output's shape prevails", M, (5, 9), 2, 3, 1, 1),
    case(
        "argmax_forward: ties", [[1, 3, 2, 3, 0], [-2, -2, -2, -2, -2], [-5, -4, -3, -2, -1]], (3,)
    ),
]

TIES = [[1, 1, 0, 2, 2], [1, 0, 2, 2, -1], [-3, -3, -1, -1, -1]]
WINDOWS = [
    pair("conv2d_forward", (5, 7), (3, 2), (3, 6)),
    pair(
        "conv2d_multi_forward: strided, more padding after",
        (2, 5, 4),
        (36,),
        (3,),
        (3, 4, 5),
        2,
        3,
        3,
        2,
        1,
        0,
        2,
        1,
    ),
    pair(
        "conv2d_multi_forward: one plane, not all read",
        (5, 7),
        (2, 1, 2, 3),
        (2,),
        (2, 3, 2),
        1,
        2,
        2,
        3,
        0,
        2,
        1,
        3,
    ),
    pair("im2col: one plane", M, (6, 6), 2, 3),
    pair("im2col: channels", (2, 4, 5), (12, 8), 3, 2),
    pair("max_pool_1d_forward: overlapping", [0, 1, 5, 2, -3, -1, -2, 9], (3,), (3,), 3, 2),
    case("max_pool_1d_forward: ties", [2, 2, 1, -1, -1, -3, -1], (5,), (5,), 3, 1),
    case("max_pool_1d_backward: odd indices", (7,), [-1, 2.9, 2, 5, NAN, 0, -4], (5,)),
    pair("max_pool_2d_forward: overlapping", (5, 8), (2, 3), (2, 3), 3, 2),
    case("max_pool_2d_forward: ties", TIES, (2, 4), (2, 4), 2, 1),
    case("max_pool_2d_backward: odd indices", (2, 3), [[-1, 14.5, 14], [15, NAN, 6]], M),
    pair("avg_pool_2d_forward: overlapping", (5, 8), (2, 3), 3, 2),
    pair("avg_pool_2d_forward: with gaps", (5, 9), (2, 3), 2, 3),
    pair("global_avg_pool_forward", M, (5,)),
]

NORMS = [
    case("batch_norm_1d_forward: [F] in training", *batch_norm((5,), 5, True)),
    pair("batch_norm_1d_forward: [F] in evaluation", *batch_norm((5,), 5, False)),
    pair("batch_norm_1d_forward: [N, F] in training", *batch_norm(M, 5, True)),
    case("batch_norm_1d_forward: [N, F] in evaluation", *batch_norm(M, 5, False)),
    pair("batch_norm_2d_forward: in training", *batch_norm((2, 3, 5), 2, True)),
    case("batch_norm_2d_forward: in evaluation", *batch_norm((2, 3, 5), 2, False)),
    pair("layer_norm_forward", M, (5,), (5,), M, (3,), (3,), 0.01),
    case("layer_norm_forward: in place", M, (5,), (5,), "x", (3,), (3,), 1e-5),
    case("layer_norm_forward: large", normal(*M) * 1e25, (5,), (5,), M, (3,), (3,), 1e-5),
    case("rms_norm_forward: large", normal(*M) * 1e25, (5,), M, (3,), 1e-5, False),
    pair("rms_norm_forward", M, (5,), M, (3,), 0.01, False),
    pair("rms_norm_forward: plus one", M, (5,), M, (3,), 0.01, True),
    pair("rms_norm_forward: frozen scale", M, (5,), M, (3,), 0.01, False, dw=None),
    pair("rms_norm_forward: plus one without a scale", M, None, M, (3,), 0.01, True),
]

SEQUENCES = [
    case("markov_count: order 2", [0, 1, 2, 0, 1, 2.9, 2, 1, 0, 1, 2], (9, 3), 2, 3),
    case("markov_count: out of range", [0, 1, 3, 2, 0, -1, 1, 1, NAN, 2, 0], (3, 3), 1, 3),
    case("markov_count: no whole window", [0, 1], (9, 3), 2, 3),
    case("markov_normalize", [[1, 0, 3], [0, 0, 0], [0, 7, 0], [0.1, 0.2, 0.1]], (4, 3), 4, 3),
    case(
        "markov_predict",
        [[2, 0], [0, 2.9], [0, 3], [1, -1], [NAN, 1], [2, 2], [1, 0]],
        fractions(9, 3),
        (7, 3),
        2,
        3,
    ),
    pair("causal_mask_forward", (2, 3, 5, 5), (2, 3, 5, 5), 2, 3, 5),
    pair("rope_forward", (2, 5, 3, 4), (5, 2), (5, 2), (2, 5, 3, 4), 2, 5, 3, 4),
    pair("rope_forward: wide tables", (1, 3, 2, 6), (3, 7), (3, 7), (1, 3, 2, 6), 1, 3, 2, 6),
    case("rope_forward: in place", (1, 3, 2, 6), (3, 3), (3, 3), "x", 1, 3, 2, 6),
]

ENTRIES = {
    "arithmetic": ARITHMETIC,
    "functions": FUNCTIONS,
    "matrices": MATRICES,
    "training": TRAINING,
    "indexing": INDEXING,
    "windows": WINDOWS,
    "norms": NORMS,
    "sequences": SEQUENCES,
}


def apart(case):
    """Give a case unique tensor names, so that it can share a buffer with its forward case."""

    def rename(value):
        if isinstance(value, list):
            return [rename(name) for name in value]
        return f"backward of {value}" if isinstance(value, str) else value

    commands = [
        Command(opcode, {field: rename(value) for field, value in operands.items()})
        for opcode, operands in case.commands
    ]
    return Case(case.label, commands, {rename(name): x for name, x in case.tensors.items()})


def cases_of(entry):
    return [entry.forward, apart(entry.backward)] if isinstance(entry, Pair) else [entry]


FAMILIES = {
    family: [case for entry in entries for case in cases_of(entry)]
    for family, entries in ENTRIES.items()
}
CASES = [case for cases in FAMILIES.values() for case in cases]
PAIRS = [entry for entries in ENTRIES.values() for entry in entries if isinstance(entry, Pair)]
