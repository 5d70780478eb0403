"""The optimizers against PyTorch's, and their state dicts."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from tests.pytorch import digest, store, stored
from tests.support import batch, close, normal, trainer

OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "adam": ("Adam", {}),
    "adam_decay": ("Adam", {"weight_decay": 0.5, "maximize": True}),
    "adam_decoupled": ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    "amsgrad": ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}),
    "adamw": ("AdamW", {}),
    "adamw_options": ("AdamW", {"betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.5}),
    "adamw_amsgrad": ("AdamW", {"amsgrad": True, "betas": (0.9, 0.3)}),
    "rmsprop": ("RMSprop", {}),
    "centered": ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    "adagrad": ("Adagrad", {}),
    "adagrad_options": (
        "Adagrad",
        {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1, "eps": 0.01},
    ),
}
CLASSES = sorted({kind for kind, _ in OPTIMIZERS.values()})


def trained(library, make, wrap=lambda step: step):
    """Train two tensors, and return them and the state. The second starts with no gradient."""
    runs = {}
    for name, (kind, options) in OPTIMIZERS.items():
        a, b = (make(normal(3, seed=seed), requires_grad=True) for seed in (0, 1))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.02}]
        runs[name] = a, b, getattr(library.optim, kind)(groups, lr=0.05, **options)

    @wrap
    def step(both):
        for a, b, optimizer in runs.values():
            optimizer.zero_grad()
            ((a * a * b).sum() if both else (a * a).sum()).backward()
            optimizer.step()

    for number in range(20):
        step(number > 1)
    return {
        name: {"a": a, "b": b, **optimizer.state_dict()["state"].get(1, {})}
        for name, (a, b, optimizer) in runs.items()
    }


def check(results):
    for name, found in results.items():
        for key, expected in stored(__file__)[name].items():
            np.testing.assert_allclose(digest(found[key]), expected, 2e-5, 2e-5, err_msg=name + key)


def test_each_optimizer_matches_pytorchs(engine):
    check(trained(pt, pt.asarray, pt.jit))


def test_each_optimizer_matches_pytorchs_without_jit(reference):
    check(trained(pt, pt.asarray))


@pytest.mark.parametrize("name", ["adamw", "amsgrad", "adamw_options", "centered", "adagrad"])
def test_gradients_whose_squares_overflow_give_the_steps_of_float64(engine, name):
    kind, options = OPTIMIZERS[name]
    sizes = [[1, 1e19, 3e19, 1e25, -1e38], [1e30, 1, -1e18, 1e25, 1], *[[1, 1e18, 1, -1e24, 1]] * 9]

    def steps(dtype):
        w = nn.Parameter(np.zeros(5, dtype))
        optimizer = getattr(optim, kind)([w], lr=0.1, **options)

        @pt.jit
        def step(size):
            optimizer.zero_grad()
            (w * size).sum().backward()
            optimizer.step()
            return w.detach()

        return [step(np.array(size, dtype)).numpy() for size in sizes]

    with pt.Engine("reference").activate():
        expected = steps(np.float64)
    np.testing.assert_allclose(steps(np.float32), expected, 1e-4, 1e-6)


def test_a_square_that_float32_holds_is_stored_as_it_is(engine):
    w, sizes = nn.Parameter(np.zeros(2, np.float32)), np.array([3, 15 * 2.0**60], np.float32)
    optimizer = optim.Adagrad([w])
    (w * sizes).sum().backward()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["sum"].tolist() == (sizes * sizes).tolist()


@pytest.mark.parametrize("kind", CLASSES)
def test_the_defaults_are_pytorchs(reference, kind):
    ours = getattr(optim, kind)([pt.ones(1)]).defaults
    expected = stored(__file__)[kind]
    assert {name: list(x) if name == "betas" else x for name, x in ours.items()} == {
        name: expected[name] for name in ours
    }


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_dict_restores_the_options_and_the_state(reference, name):
    kind, options = OPTIMIZERS[name]
    model, optimizer, step = trainer(4, 3, optimizer=getattr(optim, kind), lr=0.1, **options)
    other, fresh, resumed = trainer(4, 3, optimizer=getattr(optim, kind))
    data, resumed = batch(8, 4, 3), pt.jit(resumed)
    resumed(*data), step(*data), step(*data)
    saved = model.state_dict(), optimizer.state_dict()
    expected = [step(*data).item() for _ in range(3)]
    other.load_state_dict(saved[0]), fresh.load_state_dict(saved[1])
    assert [resumed(*data).item() for _ in range(3)] == expected


def test_a_parameter_missing_from_the_state_dict_is_reset(reference):
    _, optimizer, step = trainer(4, 3, optimizer=optim.Adagrad, initial_accumulator_value=2)
    step(*batch(8, 4, 3))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})
    state = optimizer.state_dict()["state"][1]
    assert state["step"].item() == 0 and state["sum"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][1].pop("exp_avg"), r"parameter 1 lacks \['exp_avg'\]"),
        (lambda s: s["state"][1].update(exp_avg=np.ones(9)), r"state.1.exp_avg.*\(3,\).*\(9,\)"),
        (lambda s: s["state"][1].update(exp_avg=None), "state.1.exp_avg"),
        (lambda s: s["state"].update({7: {}}), r"unexpected \[7\]"),
        (lambda s: s["param_groups"][0].pop("betas"), r"lacks \['betas'\]"),
        (lambda s: s["param_groups"][0].update(eps=-1), "eps cannot be negative"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "max_exp_avg_sq"),
        (
            lambda s: s["param_groups"][0]["params"].pop(),
            "has 2 parameters, but the saved one has 1",
        ),
        (lambda s: s["param_groups"].clear(), "list of 1 groups"),
        (lambda s: s.pop("state"), r"lacks \['state'\]"),
    ],
)
def test_a_bad_state_dict_raises_and_changes_nothing(reference, damage, message):
    _, optimizer, step = trainer(4, 3)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 0.5
    step(*batch(8, 4, 3))
    before = repr(optimizer.state_dict())
    damage(saved)
    with pytest.raises(pt.PolytapeError, match=message):
        optimizer.load_state_dict(saved)
    assert repr(optimizer.state_dict()) == before


def test_half_precision_parameters_get_float32_state(reference):
    w = pt.asarray(np.float16([1, 1]), requires_grad=True)
    optimizer = optim.Adam([w], lr=0.25)
    w.grad = pt.asarray(np.float16([1e-4, 0]))
    optimizer.step()
    assert w.dtype == pt.float16 and w.tolist() == [0.75, 1]
    assert optimizer.state[w]["exp_avg_sq"].dtype == pt.float32


def test_a_subclass_with_its_own_step_is_recorded_and_saved(reference):
    class Sign(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.5})
            for parameter, state in self.state.items():
                state["sum"] = pt.zeros_like(parameter)

        @pt.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["sum"] += p.grad
                    p -= group["lr"] * pt.sign(self.state[p]["sum"])

    w = pt.asarray([2.0], requires_grad=True)
    optimizer = Sign([w])
    step = pt.jit(lambda: (optimizer.zero_grad(), (w * w).sum().backward(), optimizer.step()))
    step()
    saved = optimizer.state_dict()
    step()
    optimizer.load_state_dict(saved)
    assert w.item() == 1 and optimizer.state[w]["sum"].item() == 4


def test_bad_arguments_raise(reference):
    params = list(nn.Linear(2, 2).parameters())
    for make, message in [
        (lambda: optim.SGD([]), "no parameters"),
        (lambda: optim.SGD(params * 2), "twice"),
        (lambda: optim.SGD(params, lr=-1), "lr cannot be negative"),
        (lambda: optim.SGD(params, nesterov=True), "Nesterov"),
        (lambda: optim.AdamW(params, betas=(0.9, 1)), "betas"),
        (lambda: optim.Adam(params, betas=0.9), "betas"),
        (lambda: optim.RMSprop(params, alpha=-1), "alpha"),
        (lambda: optim.Adagrad(params, lr_decay="fast"), "lr_decay"),
        (lambda: optim.Adam([pt.asarray([1j])]), "complex"),
        (lambda: pt.jit(lambda: optim.SGD(params))(), "outside the jit function"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()


def test_a_step_with_no_gradients_is_refused_unless_all_is_frozen(reference):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    model.to(pt.float64)(pt.ones(2)).sum().backward()
    with pytest.raises(pt.GradientError, match=r"no gradients.*Module\.to"):
        optimizer.step()
    optim.SGD(nn.Linear(2, 2).requires_grad_(False).parameters()).step()


def test_changing_an_option_reaches_a_recorded_step(reference):
    w = pt.asarray([1.0], requires_grad=True)
    optimizer = optim.SGD([w], lr=0.5)
    step = pt.jit(lambda: (optimizer.zero_grad(), (w * 0).backward(), optimizer.step()))
    step()
    optimizer.param_groups[0]["weight_decay"] = 1.0
    step()
    assert w.item() == 0.5


def test_accumulated_gradients_give_the_step_of_the_whole_batch(engine):
    (x, y), (whole, _, step) = batch(12, 4, 3), trainer(4, 5, 3, lr=0.1)
    model, optimizer, _ = trainer(4, 5, 3, lr=0.1)

    @pt.jit
    def part(x, y, last):
        (nn.functional.cross_entropy(model(x), y) / 3).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    step = pt.jit(step)
    for _ in range(3):
        step(x, y)
        for i in range(3):
            part(x[i::3], y[i::3], i == 2)
    for found, expected in zip(model.parameters(), whole.parameters(), strict=True):
        close(found, expected, 1e-4)


if __name__ == "__main__":
    import torch

    found = {
        n: {k: digest(x) for k, x in r.items()} for n, r in trained(torch, torch.tensor).items()
    }
    defaults = {kind: getattr(torch.optim, kind)([torch.ones(1)]).defaults for kind in CLASSES}
    store(__file__, found | defaults)
