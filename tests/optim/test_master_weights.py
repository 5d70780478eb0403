"""Half-precision weights train as float32 ones do."""

import copy

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from tests.support import normal

HALVES = ["float16", "bfloat16"]
FORMS = pytest.mark.parametrize("wrap", [lambda step: step, pt.jit], ids=["plain", "jit"])


class Smoothed(optim.Optimizer):
    """A subclass written as the documentation describes."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for parameter, state in self.state.items():
            state["mean"] = pt.zeros_like(parameter)

    def step(self, closure=None):
        loss = closure and closure()
        with pt.no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["mean"] += (p.grad - self.state[p]["mean"]) * 0.3
                    p -= group["lr"] * self.state[p]["mean"]
        return loss


class Shrinking(optim.Adam):
    @pt.no_grad()
    def step(self):
        for p in self.state:
            p.grad = p.grad * 2
        super().step()
        for p in self.state:
            p *= 1 - 1e-5
        self.zero_grad()


RULES = {
    "sgd": lambda p: optim.SGD(p, 1e-4, weight_decay=0.1),
    "momentum": lambda p: optim.SGD(p, 1e-5, momentum=0.9, maximize=True),
    "adam": lambda p: optim.Adam(p, 1e-4, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, 1e-4, weight_decay=0.5),
    "rmsprop": lambda p: optim.RMSprop(p, 1e-5),
    "adagrad": lambda p: optim.Adagrad(p, 1e-4),
    "subclass": lambda p: Smoothed(p, 1e-4),
    "extended": lambda p: Shrinking(p, 1e-4),
}
START, SLOPES = np.float32([1, -1.5, 0.25, 0]), np.float32([1, -2, 0.5, 1])


def run(rule, dtype, wrap=lambda step: step):
    w = nn.Parameter(START.astype(pt.asarray(0, dtype=dtype).dtype))
    w.name = "w"
    optimizer = RULES[rule]([w])

    @wrap
    def step():
        optimizer.zero_grad()
        (w * SLOPES).sum().backward()
        optimizer.step()

    return w, optimizer, step


def repeat(step, times):
    for _ in range(times):
        step()


def master(optimizer):
    return optimizer.state_dict()["state"][0]["master_weight"].numpy()


def follows_float32(rule, dtype, wrap, steps):
    (w, optimizer, step), (wide, _, wide_step) = run(rule, dtype, wrap), run(rule, "float32", wrap)
    repeat(step, steps), repeat(wide_step, steps)
    np.testing.assert_allclose(master(optimizer), wide.numpy(), 1e-6)
    assert w.dtype.name == dtype and (w.numpy() == master(optimizer).astype(w.dtype)).all()
    assert (master(optimizer) != START).all()


@FORMS
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rule", RULES)
def test_small_updates_accumulate_as_in_float32(reference, rule, dtype, wrap):
    follows_float32(rule, dtype, wrap, 30)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rule", "wrap"), [("adamw", pt.jit), ("subclass", lambda step: step)])
def test_small_updates_accumulate_on_each_device(engine, rule, dtype, wrap):
    follows_float32(rule, dtype, wrap, 60)


@FORMS
@pytest.mark.parametrize("rule", ["adam", "subclass"])
def test_a_write_to_the_parameter_overrides_its_master_weight(reference, rule, wrap):
    w, optimizer, step = run(rule, "bfloat16", wrap)
    repeat(step, 10)
    before = master(optimizer)
    with pt.no_grad():
        w[0] = 0
    step()
    assert abs(w[0].item()) < 2e-4
    np.testing.assert_allclose(master(optimizer)[1:], before[1:], atol=2.1e-4)


@FORMS
@pytest.mark.parametrize("rule", ["sgd", "adamw", "subclass"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_matches_an_uninterrupted_one(reference, tmp_path, rule, wrap, order):
    (w, optimizer, step), (twin, other, resumed) = (run(rule, "bfloat16", wrap) for _ in range(2))
    repeat(step, 25), repeat(resumed, 3)
    pt.save_checkpoint(tmp_path / "run", w=w, optimizer=optimizer)
    pt.load_checkpoint(tmp_path / "run", **dict([("w", twin), ("optimizer", other)][::order]))
    repeat(step, 20), repeat(resumed, 20)
    assert master(other).tolist() == master(optimizer).tolist()


def test_a_tape_and_a_deep_copy_have_master_weights_of_their_own(reference):
    w, optimizer, step = run("subclass", "bfloat16", pt.jit)
    repeat(step, 10)
    program, (twin, other) = (
        reference.compile(step.tape().to_bytes()),
        copy.deepcopy((w, optimizer)),
    )
    twin.grad = pt.asarray(SLOPES).astype(twin.dtype)
    repeat(step, 10), repeat(program, 10), repeat(other.step, 10)
    assert program.state["w.master_weight"].tolist() == master(optimizer).tolist()
    np.testing.assert_allclose(master(other), master(optimizer), 1e-6)


def test_state_dicts_load_with_and_without_master_weights(reference):
    (w, half, step), (_, wide, wide_step) = run("adam", "bfloat16"), run("adam", "float32")
    repeat(step, 5), repeat(wide_step, 5)
    without = wide.state_dict()
    wide.load_state_dict(half.state_dict()), half.load_state_dict(without)
    assert wide.state_dict()["state"][0].keys() == without["state"][0].keys()
    before = w.numpy().astype(np.float32)
    step()
    np.testing.assert_allclose(master(half), before - 1e-4 * np.sign(SLOPES), atol=1e-6)


@FORMS
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("rule", [optim.SGD, Smoothed])
def test_a_scaler_keeps_tiny_float16_gradients_and_skips_an_overflow(reference, rule, clips, wrap):
    w = nn.Parameter(np.float16([1]))
    optimizer, scaler = rule([w], lr=1e4), optim.GradScaler()

    @wrap
    def step(slope):
        optimizer.zero_grad()
        scaler.scale((w.astype(pt.float32) * slope).sum()).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([w], 2**-20)
        scaler.step(optimizer)
        scaler.update()

    share = 1 if rule is optim.SGD else 0.3
    step(np.float32(np.inf)), step(np.float32(2**-27))
    assert 1 - master(optimizer).item() == pytest.approx(1e4 * 2**-27 * share, rel=0.06)
    before = master(optimizer)
    step(np.float32(np.inf))
    assert master(optimizer) == before
    step(np.float32(2**-4))
    assert (before - master(optimizer) < 0.02) == clips


@FORMS
def test_the_closure_of_a_subclass_works_on_the_parameters(reference, wrap):
    w = nn.Parameter(np.float16([1]))
    optimizer = Smoothed([w], 1e-4)

    def closure():
        optimizer.zero_grad()
        w.sum().backward()

    repeat(wrap(lambda: optimizer.step(closure)), 30)
    assert w.item() == pytest.approx(1 - 27.7e-4, abs=3e-4)


def test_a_subclass_that_bypasses_the_master_weights_raises(reference):
    class Direct(optim.SGD):
        def step(self):
            w.assign(w.detach() - 1e-4)

    class Compiled(optim.SGD):
        step = pt.jit(lambda self: None)

    w = nn.Parameter(np.float16([1]))
    for rule, remedy in (Direct, "self.param_groups"), (Compiled, "the function that calls it"):
        with pytest.raises(pt.DTypeError, match=remedy):
            rule([w]).step()


@pytest.mark.parametrize("dtype", HALVES)
def test_running_statistics_update_as_in_float32(reference, dtype):
    x = pt.asarray(normal(8, 2) + 3).astype(dtype)
    made, wide = nn.BatchNorm1d(2, momentum=1e-4, dtype=dtype), nn.BatchNorm1d(2, momentum=1e-4)
    converted = nn.BatchNorm1d(2, momentum=1e-4).to(dtype)
    for _ in range(5):
        assert made(x).dtype == converted(x).dtype == wide(x).dtype == x.dtype
    assert made.running_var.tolist() == converted.running_var.tolist() == wide.running_var.tolist()
    assert made.eval()(x).dtype == x.dtype
