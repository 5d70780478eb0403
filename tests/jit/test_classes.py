"""An object that a call creates has no guards of its own, but its class may change."""

import copy
import dataclasses
import enum
import operator

import pytest

import polytape as pt
from polytape import nn
from tests.jit.support import counted


def classes():
    class Base:
        k, unread, table = 1, 1, [1]

        def method(self):
            return 1

        @property
        def computed(self):
            return 1

        @classmethod
        def of_class(cls):
            return 1

        @staticmethod
        def static():
            return 1

        def __getitem__(self, key):
            return 1

        def __neg__(self):
            return 1

        def __call__(self):
            return 1

        def own(self):
            return self.k

    class Plain(Base):
        pass

    class Filled(Base):
        def __init__(self):
            self.x = 0

    @dataclasses.dataclass
    class Data(Base):
        x: int = 0

    class Listed(Base, list):
        pass

    return Base, {"plain": Plain, "filled": Filled, "data": Data, "list": Listed}


def set_to(name, wrap=lambda method: method):
    return lambda kind, value: setattr(kind, name, wrap(lambda *_: value))


def set_k(kind, value):
    kind.k = value


READS = {
    "attribute": (lambda x: x.k, set_k),
    "in a method": (lambda x: x.own(), set_k),
    "getattr": (lambda x: getattr(x, "later", 1), lambda kind, v: setattr(kind, "later", v)),
    "attrgetter": (operator.attrgetter("k"), set_k),
    "of a copy": (lambda x: copy.copy(x).k, set_k),
    "in a container": (lambda x: {"x": [x]}["x"][0].k, set_k),
    "item": (lambda x: x.table[0], lambda kind, value: kind.table.insert(0, value)),
    "method": (lambda x: x.method(), set_to("method")),
    "property": (lambda x: x.computed, set_to("computed", property)),
    "classmethod": (lambda x: x.of_class(), set_to("of_class", classmethod)),
    "staticmethod": (lambda x: x.static(), set_to("static", staticmethod)),
    "subscript": (lambda x: x[0], set_to("__getitem__")),
    "operator": (lambda x: -x, set_to("__neg__")),
    "call": (lambda x: x(), set_to("__call__")),
}


@pytest.mark.parametrize("made", ["inside", "inline", "outside"])
@pytest.mark.parametrize("where", ["class", "base"])
@pytest.mark.parametrize("name", classes()[1])
@pytest.mark.parametrize("read", READS)
def test_a_change_to_the_class_is_detected(reference, read, name, where, made):
    (base, kinds), (read, change) = classes(), READS[read]
    kind, instance = kinds[name], kinds[name]()
    function = pt.jit(
        {
            "inside": lambda: pt.ones(1) * read(kind()),
            "inline": lambda: pt.ones(1) * next(map(read, [kind()])),
            "outside": lambda: pt.ones(1) * read(instance),
        }[made]
    )
    assert [function().item(), function().item()] == [1, 1]
    for value in (2, 3, 0.5, 0.25, 1.5):
        change(kind if where == "class" else base, value)
        assert function().item() == value


def test_an_unread_class_attribute_causes_no_new_recording(reference):
    for kind in classes()[1].values():
        function, recordings = counted(lambda kind=kind: pt.ones(1) * kind().k * kind().method())
        for kind.unread in range(3):
            assert function().item() == 1
        assert len(recordings) == 1


def test_a_replaced_constructor_is_detected(reference):
    kind = classes()[1]["filled"]
    function = pt.jit(lambda: pt.ones(1) * kind().x)
    for value in (1, 2, 3):
        kind.__init__ = lambda self, value=value: setattr(self, "x", value)
        assert function().item() == value


def test_an_inherited_float_is_one_input_for_all_that_inherit_it(reference):
    base, kinds = classes()
    first, second = kinds["plain"](), kinds["filled"]()
    function, recordings = counted(
        lambda: pt.ones(1) * (base.k + first.k + second.k + kinds["data"]().k + len(vars(first)))
    )
    for base.k in (0.5, 0.25, 1.5, 2.5):
        assert function().item() == 4 * base.k
    assert len(recordings) == 2 and not vars(first) and "k" not in vars(kinds["data"])
    second.k, kinds["data"].k = 10.0, 100.0
    assert function().item() == 115


class Constant:
    def __init__(self, value):
        self.value = value

    def __get__(self, instance, owner=None):
        return self.value


def descriptors_state():
    kind = type("Owner", (), {"k": (descriptor := Constant(0))})
    return lambda: kind().k, lambda value: setattr(descriptor, "value", value)


def replaced_descriptor():
    kind, kept = type("Owner", (), {}), []

    def change(value):
        kept.append(Constant(value))
        kind.k = kept[-1]

    return lambda: kind().k, change


def replaced_class():
    instance = classes()[1]["plain"]()

    def change(value):
        instance.__class__ = type("Other", (), {"method": lambda _: value})

    return lambda: instance.method(), change


def replaced_class_of_a_layer():
    model = nn.Sequential(nn.Identity())

    def change(value):
        model[0].__class__ = type("Other", (nn.Identity,), {"forward": lambda _, x: x * value})

    return lambda: model(pt.ones(1)), change


def method_of_a_base():
    base, kept = classes()[0], []

    class Child(base):
        def method(self):
            return super().method()

    def change(value):
        kept.append(base.method)
        base.method = lambda _: value

    return Child().method, change


def attribute_of(owner):
    return lambda: owner.k, lambda value: setattr(owner, "k", value)


def attribute_of_an_enums_member():
    return attribute_of(enum.Enum("Mode", "FAST").FAST)


def value_of_an_enums_member():
    mode = enum.Enum("Mode", {"FAST": [0]})
    return lambda: mode.FAST.value[0], lambda value: mode.FAST.value.insert(0, value)


def attribute_of_a_string():
    return attribute_of(type("Name", (str,), {})("text"))


def attribute_of_a_tuple():
    return attribute_of(type("Pair", (tuple,), {})((1, 2)))


def attribute_of_a_made_dataclass():
    kind = dataclasses.make_dataclass("Settings", [])
    return lambda: kind().k, lambda value: setattr(kind, "k", value)


@pytest.mark.parametrize(
    "case",
    [
        *(descriptors_state, replaced_descriptor, replaced_class, replaced_class_of_a_layer),
        *(method_of_a_base, attribute_of_an_enums_member, value_of_an_enums_member),
        *(attribute_of_a_string, attribute_of_a_tuple, attribute_of_a_made_dataclass),
    ],
)
def test_state_reached_through_descriptors_and_classes_is_guarded(reference, case):
    read, change = case()
    function, recordings = counted(lambda: pt.ones(1) * read())
    for value in (1, 2, 0.5, 0.25, 1.5, 3):
        change(value)
        assert function().item() == value
    count = len(recordings)
    assert function().item() == 3 and len(recordings) == count


@pytest.mark.parametrize("made", ["inside", "outside"])
@pytest.mark.parametrize(
    ("base", "name", "result", "read"),
    [
        (object, "__bool__", False, lambda x: 1 if x else 2),
        (object, "__len__", 0, lambda x: 1 if x else 2),
        (object, "__eq__", True, lambda x: 2 if x == 0 else 1),
        (object, "__getattr__", 2, lambda x: getattr(x, "absent", 1)),
        (dict, "__contains__", True, lambda x: 2 if "absent" in x else 1),
    ],
)
def test_a_special_method_that_a_class_gains_is_detected(reference, base, name, result, read, made):
    parent = type("Parent", (base,), {})
    kind = type("Child", (parent,), {})
    instance = kind()
    function = pt.jit(lambda: pt.ones(1) * read(kind() if made == "inside" else instance))
    assert function().item() == 1
    setattr(parent, name, lambda *_: result)
    assert function().item() == 2
