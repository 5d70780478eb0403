"""A recording keeps no model alive."""

import gc
import weakref

import pytest

import polytape as pt
from polytape import nn, optim


def test_each_fold_trains_its_own_model_and_frees_the_last(engine):
    @pt.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    last = None
    for _ in range(3):
        model = nn.Linear(2, 1)
        optimizer, before = optim.SGD(model.parameters(), lr=1.0), model.bias.item()
        step(pt.ones(2)), step(pt.ones(2))
        assert model.bias.item() == pytest.approx(before - 2)
        gc.collect()
        assert last is None or last() is None
        last = weakref.ref(model.weight)


@pytest.mark.parametrize("as_method", [True, False])
def test_a_dropped_model_is_freed_at_once(reference, as_method):
    class Net(nn.Module):
        def __init__(self):
            self.layer, self.sizes = nn.Linear(2, 2), [2]

        def forward(self, x):
            self.eval()
            return self.layer(x).reshape(self.sizes)

        fast = pt.jit(forward)

    function, net = pt.jit(lambda net, x: net(x)), Net()
    for _ in range(3):
        with pt.no_grad():
            net.fast(pt.ones(2)) if as_method else function(net, pt.ones(2))
    references = weakref.ref(net), weakref.ref(net.layer.weight)
    del net
    assert [reference() for reference in references] == [None, None]


def test_a_model_that_refers_to_itself_is_collected(reference):
    class Net(nn.Module):
        def __init__(self):
            self.w, self.steps = nn.Parameter([1.0]), [self.scaled, lambda x: x * self.w]

        def scaled(self, x):
            return x * self.w

        @pt.jit
        def forward(self, x):
            return sum(step(x) for step in self.steps)

    net = Net()
    net(pt.ones(1)), net(pt.ones(1))
    reference = weakref.ref(net.w)
    del net
    gc.collect(), gc.collect()
    assert reference() is None


def test_a_replaced_parameter_is_freed(reference):
    model = nn.Linear(2, 2)
    function = pt.jit(lambda x: model(x).detach())
    function(pt.ones(2)), function(pt.ones(2))
    old = weakref.ref(model.weight)
    model.weight = nn.Parameter(pt.ones((2, 2)))
    function(pt.ones(2))
    assert old() is None
