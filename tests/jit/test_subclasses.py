"""A subclass of tuple, list or dict behaves the same under jit as outside."""

import collections
import os

import numpy as np
import pytest

import polytape as pt
from tests.jit.support import counted


class Forwarding(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Repeating(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Doubling(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class Percent(collections.namedtuple("Percent", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x * 100)


class Weighted(list):
    weight = 1

    def total(self):
        return sum(self) * self.weight


class Slotted(list):
    __slots__ = ("weight",)


def weighted(kind, x, weight):
    made = kind([x])
    made.weight = weight
    return made


def reordered(x):
    made = collections.OrderedDict(first=x, second=x * 2)
    made.move_to_end("first")
    return made


CASES = {
    "forwarding": (lambda x: Forwarding(x=x, k=0.5), lambda d: d.x * d.k),
    "own dict": (lambda x: OwnDict(x=x, k=3), lambda d: d.x * getattr(d, "k", 1)),
    "repeating": (lambda x: Repeating(x=x), lambda d: d.x + d["x"]),
    "doubling": (lambda x: Doubling(x=x), lambda d: d["x"]),
    "constructor": (Percent, lambda t: t.x),
    "attribute": (lambda x: weighted(Weighted, x, x + 1), lambda items: items.total()),
    "slot": (lambda x: weighted(Slotted, x, x + 1), lambda items: items[0] * items.weight),
    "counter": (lambda x: collections.Counter({"x": x}), lambda d: d["x"] + d["missing"]),
    "order": (reordered, lambda d: next(iter(d.values()))),
    "factory": (
        lambda x: collections.defaultdict(int, x=x),
        lambda d: d["x"] + d.default_factory(),
    ),
}
cases = pytest.mark.parametrize(("make", "use"), CASES.values(), ids=CASES)


@cases
def test_an_argument_keeps_its_class(reference, make, use):
    function, recordings = counted(use)
    for value in (1.0, 2.0, 3.0):
        given = make(pt.full(2, value))
        assert function(given).tolist() == use(given).tolist()
    assert len(recordings) == 1


@cases
def test_a_result_keeps_its_class(reference, make, use):
    function, recordings = counted(make)
    for value in (1.0, 2.0, 3.0):
        found, expected = function(x := pt.full(2, value)), make(x)
        assert type(found) is type(expected)
        assert use(found).tolist() == use(expected).tolist()
    assert len(recordings) == 1


def test_an_arguments_attributes_and_class_are_guarded(reference, monkeypatch):
    function, x = pt.jit(lambda items: items.total()), pt.ones(1)
    assert [function(weighted(Weighted, x, k)).item() for k in (2, 3, 0.5, 4.0)] == [2, 3, 0.5, 4]
    assert function(Weighted([x])).item() == 1
    monkeypatch.setattr(Weighted, "weight", 7)
    assert function(Weighted([x])).item() == 7


def test_a_default_that_a_replay_would_not_insert_is_refused(reference):
    with pytest.raises(pt.RecordingError, match="cannot change a list or dict"):
        pt.jit(lambda d: pt.ones(1) * d["new"])(collections.defaultdict(int))


def test_a_native_tuple_subclass_is_flattened_by_its_items(reference):
    assert pt.jit(lambda size: pt.ones(size).sum())(os.terminal_size((2, 3))).item() == 6


@pytest.mark.parametrize("kind", [collections.OrderedDict, OwnDict, Repeating])
def test_a_tape_gives_a_plain_dict(reference, kind):
    x = np.ones(2, np.float32)
    tape = pt.jit(lambda d: kind(y=d["x"] * 2)).tape(kind(x=x))
    tape = pt.Tape.from_bytes(tape.to_bytes())
    assert (len(tape.arguments), tape.outputs) == (1, ("y",))
    assert reference.run(tape, x)["y"].tolist() == [2, 2]


def test_a_tape_keeps_the_tensors_in_a_results_attributes(reference):
    x = np.ones(1, np.float32)
    tape = pt.jit(lambda x: weighted(Weighted, x * 2, x * 3)).tape(x)
    items, attributes = reference.run(pt.Tape.from_bytes(tape.to_bytes()), x)
    assert (items[0].item(), attributes["weight"].item()) == (2, 3)
