import math

import pytest

import polytape as pt
from polytape import nn, optim


@pytest.mark.parametrize("wrap", [lambda step: step, pt.jit], ids=["plain", "jit"])
def test_an_overflow_skips_the_step_and_halves_the_scale_which_then_grows(engine, wrap):
    w = pt.asarray([0.0], requires_grad=True)
    optimizer = optim.SGD([w], lr=1, momentum=0.5)
    scaler = optim.GradScaler(init_scale=8, growth_interval=2)

    @wrap
    def step(slope):
        optimizer.zero_grad()
        scaler.scale((w * slope).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(w, 2)  # It must not hide the infinity.
        scaler.step(optimizer)
        scaler.update()

    found = [(step(slope), w.item(), scaler.get_scale())[1:] for slope in (1.0, math.inf, 3.0, 1.0)]
    assert found == [(-1, 8), (-1, 4), (-3.5, 4), (-5.75, 8)]


def test_the_scaler_resumes_and_rejects_repeated_calls_before_update(reference):
    first, second = optim.GradScaler(init_scale=2, growth_interval=2), optim.GradScaler()
    first.update()
    second.load_state_dict(first.state_dict())
    second.update()
    assert second.get_scale() == 4
    second.unscale_(optimizer := optim.SGD([pt.ones(1)]))
    with pytest.raises(pt.GradientError, match=r"unscale_\(\) has already been called"):
        second.unscale_(optimizer)
    step = pt.jit(lambda: second.step(optimizer))
    step()
    with pytest.raises(pt.GradientError, match=r"step\(\) has already been called"):
        step()
