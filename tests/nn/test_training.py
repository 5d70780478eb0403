"""From the same weights, 20 steps of four models follow PyTorch's losses."""

import numpy as np
import pytest

import polytape as pt
from tests.pytorch import makers, rounded, seed_weights, store, stored
from tests.support import close, normal, slow_if

STEPS = 20


def mlp(nn):
    return nn.Sequential(
        nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 5)
    )


def cnn(nn):
    def block(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(after), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5)
    return nn.Sequential(*block(2, 4), nn.MaxPool2d(2), *block(4, 6), *head)


def lstm(nn):
    model = nn.Module()
    model.lstm, model.head = nn.LSTM(3, 8, 2, batch_first=True), nn.Linear(8, 5)
    model.forward = lambda x: model.head(model.lstm(x)[0][:, -1])
    return model


def transformer(nn):
    model = nn.Module()
    model.embed, model.head = nn.Embedding(7, 8), nn.Linear(8, 5)
    model.encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2
    )
    model.forward = lambda x: model.head(model.encoder(model.embed(x)).mean(1))
    return model


# The model, a batch for a seed, and the optimizer.
MODELS = {
    "mlp": (mlp, lambda seed: normal(16, 12, seed=seed), "Adam", {"lr": 0.01}),
    "cnn": (cnn, lambda seed: normal(8, 2, 8, 8, seed=seed), "SGD", {"lr": 0.1, "momentum": 0.9}),
    "lstm": (lstm, lambda seed: normal(8, 6, 3, seed=seed), "RMSprop", {"lr": 0.01}),
    "transformer": (
        transformer,
        lambda seed: np.random.default_rng(seed).integers(7, size=(8, 6)),
        "AdamW",
        {"lr": 0.01},
    ),
}


def losses(library, make, wrap, name):
    build, batch, kind, options = MODELS[name]
    constant, *_ = makers(make, np.float32)
    model = seed_weights(build(library.nn), constant)
    optimizer = getattr(library.optim, kind)(model.parameters(), **options)
    schedule = library.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)

    def step(x, y):
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    step = wrap(step)
    batches = [
        (constant(x), constant((np.arange(len(x)) + i) % 5))
        for i, x in enumerate(map(batch, (0, 1)))
    ]
    return [step(*batches[i % 2]).item() for i in range(STEPS)]


@pytest.mark.parametrize("name", [slow_if(n in ("lstm", "transformer"), n) for n in MODELS])
def test_jit_losses_match_pytorch(engine, name):
    expected = stored(__file__)[name]
    assert expected[-2] < 0.97 * expected[0]
    np.testing.assert_allclose(losses(pt, pt.asarray, pt.jit, name), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_eager_losses_match_pytorch(reference, name):
    close(losses(pt, pt.asarray, lambda step: step, name), stored(__file__)[name], 1e-4)


if __name__ == "__main__":
    import torch

    store(__file__, {n: rounded(losses(torch, torch.tensor, lambda f: f, n)) for n in MODELS})
