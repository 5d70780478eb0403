"""A recording is replayed for exactly as long as everything that it read is unchanged."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import json
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from tests.jit.support import Box, counted

SCALE = 2
UNREAD = 0
CASES = {}


def case(make):
    """Register a case: it returns a function, a change that affects it, and changes that do not."""
    CASES[make.__name__] = make
    return make


def setter(owner, name, value=5):
    return functools.partial(setattr, owner, name, value)


def item_setter(container, key, value=5):
    return functools.partial(operator.setitem, container, key, value)


def _scale():
    return SCALE


@case
def global_of_a_callee():
    module = sys.modules[__name__]
    module.SCALE = 2
    return lambda: _scale(), setter(module, "SCALE"), setter(module, "UNREAD")


@case
def cell_of_a_callee():
    read, unread = 2, 0

    def inner():
        return unread if read is None else read

    def change():
        nonlocal read
        read = 5

    def other():
        nonlocal unread
        unread = 5

    return lambda: inner(), change, other


@case
def cell_in_a_comprehension():
    n = 2

    def change():
        nonlocal n
        n = 5

    return lambda: sum([n for _ in range(2)]) + sum(n for _ in range(2)), change


@case
def cell_of_a_callback():
    n = 2

    def change():
        nonlocal n
        n = 5

    callbacks = [lambda x: x * n]
    return lambda: sum(map(callbacks[0], [1, 2])), change


@case
def cell_of_an_operator():
    n = 2

    class Adds:
        def __radd__(self, other):
            return other + n

    def change():
        nonlocal n
        n = 5

    adds = Adds()
    return lambda: 1 + adds, change


@case
def deep_attribute():
    box = Box(a=Box(b=Box(c=2, d=0), e=0))
    return lambda: box.a.b.c, setter(box.a.b, "c"), setter(box.a.b, "d"), setter(box.a, "e")


@case
def replaced_link():
    box = Box(a=Box(b=2))
    return lambda: box.a.b, setter(box, "a", Box(b=5))


@case
def deep_item():
    d = {"a": [0, {"b": 2, "c": 0}], "d": 0}
    inner = d["a"][1]
    others = item_setter(inner, "c"), item_setter(d["a"], 0), item_setter(d, "new")
    return lambda: d["a"][1]["b"], item_setter(inner, "b"), *others


@case
def computed_index():
    items, i = [0, 0, 2], 1
    return lambda: items[i + 1], item_setter(items, 2), item_setter(items, 0)


@case
def negative_index():
    items = [0, 2]
    return lambda: items[-1], lambda: items.append(5), item_setter(items, 0)


@case
def default_of_get():
    d = {}
    return lambda: d.get("a", 2), item_setter(d, "a"), item_setter(d, "b")


@case
def membership():
    d, names = {}, {"a"}
    return lambda: ("a" in d) + ("b" in names), lambda: names.add("b"), item_setter(d, "b")


@case
def length_and_truth():
    items = [1]
    return lambda: len(items) if items else 0, lambda: items.append(1), item_setter(items, 0)


@case
def loop_over_objects():
    boxes = [Box(n=1, m=0), Box(n=1, m=0)]
    return lambda: sum(b.n for b in boxes), setter(boxes[1], "n"), setter(boxes[1], "m")


@case
def object_from_native_code():
    boxes = {"a": Box(n=2, m=0)}
    return lambda: next(iter(boxes.values())).n, setter(boxes["a"], "n"), setter(boxes["a"], "m")


@case
def object_from_a_function():
    d = {"a": 2, "b": 0}
    get = lambda: d  # noqa: E731
    return lambda: get()["a"], item_setter(d, "a"), item_setter(d, "b")


@case
def packed_arguments():
    box = Box(n=2)
    first = lambda *args, **kwargs: [*args, *kwargs.values()].pop().n  # noqa: E731
    return lambda: first(box) + first(x=box), setter(box, "n")


@case
def attrgetter():
    boxes = [Box(n=2)]
    return lambda: sum(map(operator.attrgetter("n"), boxes)), setter(boxes[0], "n")


@case
def dotted_name():
    box = Box(a=Box(b=2.0))
    return lambda: functools.reduce(getattr, ["a", "b"], box), setter(box.a, "b", 5.0)


@case
def dotted_attrgetter_and_format():
    box, other, get = Box(a=Box(b=2.0)), Box(a=Box(b=2)), operator.attrgetter("a.b")
    return lambda: get(box) + int("{0.a.b}".format(other)), setter(box.a, "b", 5.0)  # noqa: UP030, UP032


@case
def view_of_a_dict():
    d = {"a": 2}
    values = d.values()
    return lambda: sum(values), item_setter(d, "a")


@case
def replaced_defaults():
    get = lambda n=2.0, *, m=1.0: n * m  # noqa: E731
    return lambda: get(), item_setter(get.__kwdefaults__, "m", 5.0)


@case
def computed_attribute_name():
    box, i = Box(n0=2), 0
    return lambda: getattr(box, f"n{i}"), setter(box, "n0")


@case
def attribute_that_appears():
    box = Box()
    return lambda: getattr(box, "n", 2) + hasattr(box, "n"), setter(box, "n"), setter(box, "m")


@case
def vars_of_an_object():
    box = Box(n=2, m=0)
    return lambda: vars(box)["n"] + box.__dict__["n"], setter(box, "n"), setter(box, "m")


@case
def attribute_set_through_its_dict():
    module = nn.Identity()
    module.n = 2
    return lambda: module.n, item_setter(vars(module), "n")


@case
def class_attribute():
    class Config:
        n, m = 2, 0

    config = Config()
    return lambda: config.n * type(config).n, setter(Config, "n"), setter(Config, "m")


@case
def property_and_super():
    class Base:
        def value(self):
            return self.n

    class Derived(Base):
        n, m = 2, 0

        @property
        def twice(self):
            return 2 * super().value()

    box = Derived()
    return lambda: box.twice, setter(box, "n"), setter(box, "m")


@case
def patched_method():
    class Thing:
        def value(self):
            return 2

    thing = Thing()
    return lambda: thing.value(), setter(Thing, "value", lambda self: 5)


@case
def slots_and_frozen_dataclasses():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        n: int = 2
        m: int = 0

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        inner: Slotted

    box = Frozen(Slotted())
    return lambda: box.inner.n, setter(box.inner, "n"), setter(box.inner, "m")


@case
def dynamic_attributes():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    class Proxy:
        def __init__(self, table):
            self.table = table

        def __getattr__(self, name):
            return getattr(self.table, name)

    box = Proxy(Dotted(n=2))
    return lambda: box.n, item_setter(box.table, "n")


@case
def native_getattr_hook():
    class Dotted(dict):
        __getattr__ = dict.get

    box = Dotted(n=2)
    return lambda: box.n, item_setter(box, "n")


@case
def containers_of_the_standard_library():
    d = collections.UserDict(a=collections.OrderedDict(b=collections.deque([2])), c=0)
    return lambda: d["a"]["b"][0], item_setter(d["a"]["b"], 0), item_setter(d, "c")


@case
def mapping_proxy_and_namespace():
    d = {"a": types.SimpleNamespace(n=2, m=0)}
    view = types.MappingProxyType(d)
    return lambda: view["a"].n, setter(d["a"], "n"), setter(d["a"], "m")


@case
def copies():
    box = Box(n=[2])
    return lambda: copy.deepcopy(box).n[0] + copy.copy(box).n[0], item_setter(box.n, 0)


@case
def text():
    box, d = Box(n=2), {"a": [1]}
    return lambda: int("{0.n}".format(box)) + len(json.dumps(d)), setter(box, "n")  # noqa: UP030, UP032


@case
def repr_of_a_namespace():
    box = types.SimpleNamespace(n=2)
    return lambda: len(repr(box)), setter(box, "n", 500)


@case
def long_list():
    items = list(range(1000))
    return lambda: sum(items), item_setter(items, 500)


@case
def partial():
    d = {"n": 2}
    get = functools.partial(operator.getitem, d)
    return lambda: get("n"), item_setter(d, "n")


@case
def default_argument():
    d = {"n": 2}
    get = lambda table=d: table["n"]  # noqa: E731
    return lambda: get(), item_setter(d, "n")


@case
def memoized_singleton():
    settings = functools.cache(lambda: Box(n=2))
    settings()
    return lambda: settings().n, setter(settings(), "n")


@case
def singleton_in_a_bounded_cache():
    settings = functools.lru_cache(4)(lambda: Box(n=2))
    settings()
    return lambda: settings().n, setter(settings(), "n")


@case
def context_variable():
    variable = contextvars.ContextVar("n", default=2)
    return lambda: variable.get(), lambda: variable.set(5)


@case
def thread_local():
    own = threading.local()
    own.n = 2
    return lambda: own.n, setter(own, "n")


@case
def weak_reference():
    box = Box(n=2)
    reference = weakref.ref(box)
    return lambda: reference().n, setter(box, "n")


@case
def environment_variable():
    os.environ["POLYTAPE_TEST_SCALE"] = "2"
    change = item_setter(os.environ, "POLYTAPE_TEST_SCALE", "5")
    return lambda: int(os.getenv("POLYTAPE_TEST_SCALE")), change


@case
def import_inside():
    sys.modules[__name__].SCALE = 2

    def function():
        from tests.jit.test_guards import SCALE

        return SCALE

    return function, setter(sys.modules[__name__], "SCALE")


@case
def enum_and_match():
    Mode = enum.Enum("Mode", "A B")
    box = Box(mode=Mode.A, inner=Box(n=2))

    def function():
        match box:
            case Box(mode=Mode.A, inner=Box(n=n)):
                return n

    return function, setter(box.inner, "n")


@case
def generator():
    box = Box(n=2)

    def values():
        yield box
        yield box

    return lambda: sum(x.n for x in values()), setter(box, "n")


@case
def handled_exception():
    d = {}

    def function():
        try:
            return d["n"]
        except KeyError:
            return 2

    return function, item_setter(d, "n"), item_setter(d, "m")


@case
def whole_array():
    table = np.ones(3, np.float32)
    return lambda: pt.asarray(table).sum(), item_setter(table, 1)


@case
def part_of_an_array():
    table, x = np.ones((4, 2), np.float32), pt.ones(2)
    return lambda: (x * table[: len(x)]).sum(), item_setter(table, 1), item_setter(table, 3)


@case
def array_through_a_view():
    base = np.ones(4, np.float32)
    view = base[::2]
    return lambda: float(np.sum(view.T)), item_setter(base, 2), item_setter(base, 1)


@case
def list_given_to_an_op():
    shape = [2, 3]
    return lambda: pt.ones(shape).sum(), item_setter(shape, 0)


@case
def tensor_in_a_list():
    tensors = [pt.ones(1), pt.ones(1)]
    return lambda: tensors[0], item_setter(tensors, 0, pt.zeros(1)), item_setter(tensors, 1)


@case
def number_of_another_type():
    box, x = Box(n=1), pt.asarray([1])
    return lambda: (x * box.n).dtype.kind == "f", setter(box, "n", 1.0)


@case
def replaced_layer_in_a_list():
    model = nn.Sequential(nn.Identity(), nn.ModuleList([nn.Identity()]))
    model[1][0].n = 2
    others = setter(model, "epoch"), setter(model[0], "n")
    return lambda: model[1][0].n, setter(model[1][0], "n"), *others


@case
def added_parameter():
    model = nn.Linear(1, 1)
    change = setter(model, "extra", nn.Parameter([1.0]))
    return lambda: len(list(model.parameters())), change, setter(model, "epoch")


@case
def patched_forward():
    model = nn.Sequential(nn.Identity())
    return lambda: model(pt.ones(1)), setter(model[0], "forward", lambda x: x * 5)


@case
def option_of_a_layer():
    layer = nn.LeakyReLU(0.5)
    return lambda: layer(-pt.ones(1)), setter(layer, "negative_slope", 0.25)


@case
def weight_set_through_a_layers_dict():
    layer = nn.Linear(1, 1)
    change = lambda: vars(layer).update(bias=nn.Parameter([5.0]))  # noqa: E731
    return lambda: layer(pt.ones(1)), change, setter(layer, "note")


@case
def entry_of_an_optimizers_state():
    w = nn.Parameter([1.0])
    optimizer = optim.SGD([w], momentum=0.5)
    state, group = optimizer.state[w], optimizer.param_groups[0]
    change = lambda: state.update(momentum_buffer=pt.ones(1))  # noqa: E731
    return lambda: state["momentum_buffer"] + group["momentum"], change, item_setter(group, "lr")


@case
def parameters_of_a_group():
    optimizer = optim.SGD([nn.Parameter([1.0]), nn.Parameter([2.0])])
    params = optimizer.param_groups[0]["params"]
    return lambda: sum(optimizer.param_groups[0]["params"]), params.pop


@case
def nested_jit_of_a_method():
    class Scale:
        def __init__(self):
            self.n = 2

        def get(self):
            return self.n

    scale = Scale()
    inner = pt.jit(scale.get)
    return lambda: inner() + pt.jit(lambda: 1)(), setter(scale, "n")


@case
def nested_jit():
    box = Box(n=2)
    inner = pt.jit(lambda: box.n)
    return lambda: inner(), setter(box, "n")


@case
def function_under_grad():
    box = Box(n=2)
    slope = pt.grad(lambda x: x * box.n)
    return lambda: slope(1.0), setter(box, "n")


@case
def function_with_many_names():
    box = Box(**{f"n{i}": 1 for i in range(300)})
    return eval(f"lambda: {' + '.join(f'box.n{i}' for i in range(300))}", {"box": box}), setter(
        box, "n299"
    )


@pytest.mark.parametrize("name", CASES)
def test_a_guard_fails_if_and_only_if_something_that_was_read_changes(reference, name):
    read, change, *others = CASES[name]()
    plain = lambda: pt.ones(1) * read()  # noqa: E731
    function, recordings = counted(plain)
    before = plain().item()
    assert [function().item(), function().item()] == [before] * 2
    for other in others:
        other()
        assert function().item() == before
    assert len(recordings) == 1
    change()
    assert function().item() == function().item() == plain().item() != before
    assert len(recordings) == 2


def test_a_method_follows_its_instance(reference):
    class Net(nn.Module):
        def __init__(self):
            self.w, self.head, self.config = nn.Parameter([1.0]), nn.Identity(), {"scale": 1}

        @pt.jit
        def forward(self, x):
            return self.head(x * self.w * self.config["scale"])

    net, x = Net(), pt.ones(1)
    assert net(x).item() == 1
    net.w = nn.Parameter([-2.0])
    assert net(x).item() == -2
    net.config["scale"] = 3
    assert net(x).item() == -6
    net.head = nn.ReLU()
    assert net(x).item() == 0


def test_an_object_argument_is_guarded_even_if_it_compares_by_value(reference):
    @dataclasses.dataclass(frozen=True)
    class Config:
        name: str
        scales: list = dataclasses.field(compare=False)

    function = pt.jit(lambda config: pt.ones(1) * config.scales[0])
    assert [function(Config("a", [n])).item() for n in (1, 2, 1)] == [1, 2, 1]


def test_a_replaced_optimizer_takes_over(reference):
    w = nn.Parameter([0.0])
    state = Box(optimizer=optim.SGD([w], lr=1.0))

    @pt.jit
    def step():
        state.optimizer.zero_grad()
        w.sum().backward()
        state.optimizer.step()

    step()
    state.optimizer = optim.SGD([w], lr=1.0, maximize=True)
    step(), step()
    assert w.item() == 1
    state.optimizer.param_groups[0]["maximize"] = False
    step()
    assert w.item() == 0


def test_printing_and_logging_are_not_state(reference, caplog, capsys):
    def function():
        print("printed")  # noqa: T201
        sys.stderr.write("written")
        logging.getLogger("test").warning("logged %s", 1)
        return pt.ones(1)

    function, recordings = counted(function)
    function(), function()
    assert len(recordings) == 1 and caplog.messages == ["logged 1"]
    assert capsys.readouterr() == ("printed\n", "written")


def test_names_and_keys_stay_out_of_the_guards_source(reference):
    name = "a'); raise SystemExit #\n"
    box, d = Box(**{name: 2, "class": 1}), {name: 1}
    function = pt.jit(lambda: pt.ones(1) * getattr(box, name) * d[name] * getattr(box, "class"))
    assert [function().item(), function().item()] == [2, 2]
    setattr(box, name, 5)
    assert function().item() == 5


def test_the_level_of_a_logger_is_guarded(reference):
    log = logging.getLogger("test.levels")
    function = pt.jit(lambda: pt.ones(1) * log.isEnabledFor(logging.DEBUG))
    for level in (logging.INFO, logging.DEBUG) * 2:
        log.setLevel(level)
        assert [function().item() for _ in range(3)] == [level == logging.DEBUG] * 3


def test_an_object_in_an_array_is_guarded(reference):
    boxes = np.array([Box(n=0)])
    function = pt.jit(lambda: pt.ones(1) * boxes[0].n)
    assert [function().item() for boxes[0].n in (1, 2, 3)] == [1, 2, 3]
