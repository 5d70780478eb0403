"""Containers hold any number of modules, and nesting has a limit."""

import copy

import pytest

import polytape as pt
from polytape import nn, optim


def nested(depth):
    module = nn.Softplus()
    for _ in range(depth):
        module = nn.Sequential(module)
    return module


USES = [
    lambda module: module(1.0),
    lambda module: pt.jit(module)(1.0),
    lambda module: module.apply(id),
    nn.Module.eval,
    nn.Module.state_dict,
    nn.Module.parameters,
    copy.deepcopy,
    repr,
]


@pytest.mark.parametrize("use", USES)
def test_modules_nest_a_hundred_deep_and_far_more_is_refused(reference, use):
    assert use(nested(100)) is not None
    with pytest.raises(pt.ArgumentError, match="more than 100 deep"):
        use(nested(2000))


@pytest.mark.parametrize("use", USES)
def test_a_module_that_contains_itself_raises(reference, use):
    module = nn.Sequential()
    module.append(module)
    with pytest.raises(pt.ArgumentError, match="contains itself"):
        use(module)


@pytest.mark.slow
def test_five_thousand_layers_train(reference):
    model = nn.Sequential()
    for _ in range(5000):
        model.append(nn.PReLU(init=1.0))
    optimizer = optim.SGD([{"params": model[i].weight} for i in range(len(model))], lr=0.25)

    @pt.jit
    def step(x):
        model(x).backward()
        optimizer.step()

    step(pt.asarray(-2.0))
    assert {weight.item() for weight in model.state_dict().values()} == {1.5}


def test_indexing_does_not_scan_the_container(monkeypatch):
    layers, named = nn.ModuleList([nn.ReLU()]), nn.ModuleDict({"first": nn.ReLU()})
    assert len(layers) == len(named) == 1
    monkeypatch.setattr(nn.Module, "_members", None)
    layers.append(added := nn.Tanh())
    named["second"] = added
    assert layers[1] is named["second"] is added and len(layers) == len(named) == 2


def test_a_container_follows_its_attributes():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    model = nn.Sequential({"a": a, "b": b})
    twin = copy.copy(model)
    assert list(model) == [a, b]
    model.c, model.a = c, None
    assert list(model) == [b, c]
    model.a = a
    del model.b
    assert list(model) == list(model.children()) == [a, c] and list(twin) == [a, b]
