import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from tests.support import batch, close, normal, trainer

HALVES = ["float16", "bfloat16"]


@pytest.mark.parametrize("half", HALVES)
def test_matmuls_run_in_half_precision_but_losses_norms_and_sums_do_not(reference, half):
    x, image, labels = pt.asarray(normal(4, 4)), normal(1, 1, 4, 4), np.arange(4)
    with pt.autocast(half):
        y = x @ x
        narrow = [y, F.linear(x, x, x[0]), F.conv2d(image, image, x[0, :1]), F.relu(y) * 2]
        narrow += [pt.einsum("ij,jk,kl", x, x, x), F.scaled_dot_product_attention(x, x, x)]
        wide = [F.cross_entropy(y, labels), F.mse_loss(y, y), F.softmax(y), F.layer_norm(y, 4)]
        wide += [y.sum(), pt.exp(y), y**2, y + x]
        assert (x.astype(pt.float64) @ x.astype(pt.float64)).dtype == pt.float64
        assert (labels @ pt.arange(4)).dtype == pt.int64
        with pt.autocast(enabled=False):
            wide.append(x @ x)
    assert {t.dtype.name for t in narrow} == {half} and {t.dtype for t in wide} == {pt.float32}
    assert y.tolist() == (x.astype(half) @ x.astype(half)).tolist()


def test_autocast_selects_the_recording_and_does_not_affect_vjps_or_decompositions(engine):
    x, w = normal(8, 8), pt.asarray(normal(8, 8, seed=1), requires_grad=True)
    call = pt.jit(lambda x: F.linear(x, w))
    exact = call(x)
    with pt.autocast():
        assert call(x).dtype == pt.bfloat16
        exact.backward(x)
        with pt.autocast(enabled=False):
            program = pt.jit(lambda x: F.linear(x, x)).tape(x)
        close(engine.compile(program)(x), x @ x.T)
    close(w.grad, x.T @ x)


@pytest.mark.parametrize("half", HALVES)
def test_mixed_precision_training_matches_float32_and_keeps_float32_weights(engine, half):
    data, (*_, exact) = batch(16, 8, 3), trainer(8, 16, 3, lr=0.01)
    model, optimizer, _ = trainer(8, 16, 3, lr=0.01)
    scaler = optim.GradScaler(init_scale=1024, enabled=half == "float16")

    @pt.jit
    def step(x, y):
        optimizer.zero_grad()
        with pt.autocast(half):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    exact = pt.jit(exact)
    found, expected = ([f(*data).item() for _ in range(20)] for f in (step, exact))
    assert found != expected and {p.dtype for p in model.parameters()} == {pt.float32}
    close(found, expected, 0.01)


def test_composite_layers_run_under_autocast(reference):
    x = normal(5, 2, 4)
    for layer in (nn.LSTM(4, 3), nn.GRU(4, 3), nn.TransformerEncoderLayer(4, 2, 8, 0.0)):
        with pt.autocast(pt.float16):
            y = layer(x)[0]
        close(y, layer(x)[0], 0.01)
        y.sum().backward()
        assert {p.grad.dtype for p in layer.parameters()} == {pt.float32}


def test_autocast_rejects_a_dtype_that_is_not_half_precision():
    with pytest.raises(pt.DTypeError, match="float16 or bfloat16"), pt.autocast(pt.float32):
        pass
