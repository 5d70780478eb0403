"""An object that a call makes has no guards of its own, but its class may change."""

import copy
import dataclasses
import operator

import pytest

import polytape as pt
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
def test_a_change_to_the_class_is_followed(reference, read, name, where, made):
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


def test_a_class_attribute_that_was_not_read_costs_no_recording(reference):
    for kind in classes()[1].values():
        function, recordings = counted(lambda kind=kind: pt.ones(1) * kind().k * kind().method())
        for kind.unread in range(3):
            assert function().item() == 1
        assert len(recordings) == 1


def test_a_replaced_constructor_is_followed(reference):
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
