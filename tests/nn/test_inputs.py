"""Layers and optimizers accept NumPy scalars and arrays of any layout."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.optim.lr_scheduler import StepLR
from tests.ops.forms import FORMS
from tests.support import close, normal, slow_if

X = normal(2, 4, 6, 6)


def network(n):
    pt.manual_seed(n(0))
    return nn.Sequential(
        nn.Conv2d(n(4), n(4), n(3), padding=n(1), groups=n(2), padding_mode="reflect"),
        nn.BatchNorm2d(n(4), n(0.25), n(0.5)),
        nn.ConvTranspose2d(n(4), n(2), n(2), n(2)),
        nn.MaxPool2d(n(3), n(3)),
        nn.GroupNorm(n(1), n(2)),
        nn.PReLU(n(2), n(0.5)),
        nn.Flatten(n(2)),
        nn.Dropout(n(0.25)),
        nn.TransformerEncoderLayer(n(16), n(2), n(8), n(0.0), batch_first=n(True)),
        nn.Linear(n(16), n(3)),
    )


def trained(model, optimizer, x):
    for _ in range(2):
        optimizer.zero_grad()
        (y := model(x)).var().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return y


def converted(state, array):
    if isinstance(state, dict):
        return {key: converted(value, array) for key, value in state.items()}
    return array(state.numpy()) if isinstance(state, pt.Tensor) else state


@pytest.mark.parametrize("form", [slow_if(form != "big-endian", form) for form in FORMS])
def test_numpy_sizes_inputs_and_state_give_the_same_results(reference, form):
    def run(array, n):
        model = network(n)
        betas = array(np.array([0.5, 0.75]))
        optimizer = optim.AdamW(model.parameters(), n(0.125), betas, n(0.25), n(0.5))
        StepLR(optimizer, n(1), n(0.5)).step()
        trained(model, optimizer, array(X))
        for part in (model, optimizer):
            state = converted(part.state_dict(), array)
            trained(model, optimizer, X)
            part.load_state_dict(state)
        return repr(model), trained(model, optimizer, array(X)).tolist()

    assert run(*FORMS[form]) == run(lambda x: x, lambda x: x)


@pytest.mark.parametrize("number", [np.float32, np.array])
def test_an_option_set_to_a_numpy_number_records_again(reference, number):
    layer = nn.LeakyReLU(number(0.5))
    step = pt.jit(layer)
    assert step(pt.asarray(-4.0)).item() == -2
    layer.negative_slope = number(0.25)
    assert step(pt.asarray(-4.0)).item() == -1


def test_a_schedule_keeps_an_option_that_numpy_gave(reference):
    optimizer = optim.SGD([nn.Parameter([1.0])], lr=1.0)
    schedule = StepLR(optimizer, 1, 0.5)
    step = pt.jit(schedule.step)
    for gamma in (0.5, 0.25, 0.125):
        schedule.gamma = np.float32(gamma)
        step()
    assert schedule.get_last_lr() == [1 / 64] and schedule.state_dict()["gamma"] == 0.125


def test_numpy_options_do_not_promote_a_step_to_float64(reference):
    model, wide = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2, np.float64(0.1))), np.float64
    optimizer = optim.SGD(model.parameters(), wide(0.1), wide(0.9), weight_decay=wide(0.1))
    optimizer.param_groups[0]["dampening"] = wide(0.5)

    def step(x):
        model(x).var().backward()
        nn.utils.clip_grad_norm_(model.parameters(), wide(1))
        optimizer.step()

    assert "float64" not in str(pt.jit(step).tape(X[0, 0]))


def test_an_embedding_takes_any_array(reference):
    for array, n in FORMS.values():
        layer = nn.Embedding.from_pretrained(array(X[0, 0]), padding_idx=n(-1))
        close(layer(array(np.int32([[4, 1], [0, 5]]))), X[0, 0][[[4, 1], [0, 5]],])
