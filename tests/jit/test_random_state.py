"""Fuzzes jit against the plain function, on random code whose Python state changes between calls.

A seed makes the source of a function and a list of changes. Two worlds run them, one under jit.
"""

import os
import random
import textwrap

import numpy as np
import pytest

import polytape as pt

SEEDS = int(os.environ.get("POLYTAPE_TEST_PROGRAMS", "150"))

WORLD = """
import collections, dataclasses, functools, random, types
import numpy as np
import polytape as pt
from polytape import nn, optim

class Box:
    shared = 2
    def __init__(self, **attributes): vars(self).update(attributes)
    def method(self): return self.n
    @property
    def doubled(self): return 2 * self.f

@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 1

class Net(nn.Module):
    def __init__(self, k):
        self.w, self.scale = nn.Parameter(pt.full(2, k / 4)), 1.0
        self.layers = nn.ModuleList([nn.LeakyReLU(0.5)])
    def forward(self, x):
        for layer in self.layers: x = layer(x * self.w)
        return x * self.scale if self.training else x

def closure():
    cell = 1.5
    def get(): return cell
    def put(value):
        nonlocal cell
        cell = value
    return get, put

def helper(): return number + flag

get, put = closure()
number, real, flag, key = 1, 0.5, False, "a"
box = Box(n=1, f=0.25, inner=Box(n=2, f=1.0), t=pt.ones(2))
slotted, space = Slotted(), types.SimpleNamespace(n=1, pair=(0.5, 2))
table = {"a": 1, "b": 2.5, "deep": {"list": [1, 2.0, Box(n=3, f=0.5)]}}
items, boxes, queue = [1, 2.0, 3], [Box(n=1, f=1.0), Box(n=2, f=2.0)], collections.deque([1, 2], 3)
array, tensor, total = np.ones((2, 2), np.float32), pt.ones(2), pt.zeros(2)
rng, own = np.random.default_rng(0), random.Random(0)
net = Net(1)
optimizer = optim.SGD(net.parameters(), lr=1 / 64, momentum=0.5)
"""

# Locations that can be both read and written.
LOCATIONS = (
    *("number", "real", "box.n", "box.f", "box.inner.n", "box.inner.f", "Box.shared", "slotted.n"),
    *("space.n", "table['a']", "table[key]", "table['deep']['list'][1]", "items[0]", "items[-1]"),
    *("table['deep']['list'][2].n", "boxes[0].f", "boxes[-1].n", "array[0, 1]", "queue[0]"),
    *("net.scale", "vars(box)['f']"),
)
READS = (
    *LOCATIONS,
    *("get()", "helper()", "box.method()", "box.inner.doubled", "box.shared", "sum(items)"),
    *("len(items)", "sum(b.n for b in boxes)", "max([b.f for b in boxes])", "table.get('c', 3)"),
    *(
        "getattr(box, 'extra', 1)",
        "('c' in table)",
        "array[1]",
        "array.sum()",
        "pt.asarray(array)[0]",
    ),
    *("tensor", "box.t", "total", "net(x)", "space.pair[0]", "sum(queue)", "(1 if flag else real)"),
    *("(real if real > 1 else 2)", "sorted(boxes, key=lambda b: b.n)[0].f", "int(box.f)", "s"),
    *("functools.reduce(lambda a, b: a + b.f, boxes, 0)", "(s * real)"),
)
IMPURE_READS = ("rng.integers(4).item()", "own.randrange(4)")
# Statements to run inside the function or between its calls. {v} is replaced by a value.
CHANGES = (
    *(f"{place} = {{v}}" for place in LOCATIONS),
    *(f"{place} = ({place} + 1) % 3" for place in LOCATIONS),
    *("flag = not flag", "key = 'b' if key == 'a' else 'a'", "put({v})", "table['c'] = {v}"),
    *(
        "table.pop('c', None)",
        "box.extra = {v}",
        "box.inner = Box(n={v}, f={v})",
        "items.reverse()",
    ),
    *("items = [{v}, 1]", "items[:] = [1, {v}, 2, 3]", "boxes.reverse()", "queue.rotate()"),
    *("boxes[0] = Box(n={v}, f=1.5)", "array *= -1", "array = np.full((2, 2), {v}, np.float32)"),
    *("tensor = tensor * 0.5 + {v}", "tensor.assign({v})", "box.t = pt.full(2, {v} * 1.0)"),
    *("tensor, box.t = box.t, tensor", "total.assign(total * 0.5 + {v})", "net.eval()"),
    *("net.train()", "net.layers[0].negative_slope = {v} / 4", "space.pair = ({v} * 1.0, 2)"),
    *("net.w.requires_grad = not net.w.requires_grad", "box.method = box.inner.method"),
)
OUTSIDE_CHANGES = (
    "net = Net({v}); optimizer = optim.SGD(net.parameters(), lr=1 / 64)",
    "net.w = nn.Parameter(pt.full(2, {v} / 4)); optimizer = optim.SGD(net.parameters(), lr=1 / 64)",
    *("net.layers.append(nn.Tanh())", "net.layers[0] = nn.LeakyReLU(0.25)"),
    *("optimizer.param_groups[0]['weight_decay'] = abs({v})", "vars(box).pop('extra', None)"),
    *("items.append({v})", "Box.method = lambda self: {v}", "helper = lambda: real"),
)
TRAIN = """
if net.w.requires_grad:
    optimizer.zero_grad()
    (net(x) * {read}).sum().backward()
    optimizer.step()
"""
GLOBALS = "global number, real, flag, key, items, array, tensor"
STATE = (*READS[: READS.index("s")], "net.w", "net.training", "net.w.requires_grad")


def change(rng, choices):
    return rng.choice(choices).replace("{v}", repr(rng.choice([0, 1, 2, 3, 0.5, 1.0, -1.5, 2.25])))


def function_source(rng):
    reads = READS + IMPURE_READS * (rng.random() < 0.2)
    changing, lines = rng.choice([0, 0, 0.3]), [GLOBALS, "y = x"]
    for _ in range(rng.randint(1, 7)):
        if rng.random() < changing:
            lines.append(change(rng, CHANGES))
        elif rng.random() < 0.1:
            lines.append(TRAIN.format(read=rng.choice(LOCATIONS)))
        elif rng.random() < 0.2:
            lines.append(f"if {rng.choice(LOCATIONS)} > 1: y = y - {rng.choice(reads)}")
        else:
            lines.append(f"y = y * 0.5 + x * {rng.choice(reads)}")
    return "def function(x, s):\n" + textwrap.indent("\n".join([*lines, "return y"]), "    ")


def observed(value):
    return np.float64(value.numpy() if isinstance(value, pt.Tensor) else value).ravel().tolist()


def run(seed, wrap):
    """Return the result of each call, followed by the final state."""
    rng, world = random.Random(seed), {"__name__": "world"}
    exec(WORLD + function_source(rng), world)
    function, world["x"] = wrap(world["function"]), pt.asarray([1.0, -2.0])
    for _ in range(25):
        for _ in range(rng.choice([0, 0, 1, 1, 3])):
            exec(change(rng, CHANGES + OUTSIDE_CHANGES), world)
        yield observed(function(world["x"], rng.choice([0.5, 2.0, 3.0])))
        with pt.no_grad():
            state = [x for read in STATE for x in observed(eval(read, world))]
        yield state


@pytest.mark.parametrize("seed", range(SEEDS))
def test_jit_equals_the_plain_function(reference, seed):
    for found, expected in zip(run(seed, pt.jit), run(seed, lambda f: f), strict=True):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6), function_source(
            random.Random(seed)
        )
