"""What a program stores, and how many launches it takes. One backend is enough to tell."""

import sys

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from polytape_models import GPT2, Cache, GPT2Config
from tests.compiler.test_fusion import checked
from tests.support import close, normal, open_engine, trainer


@pytest.fixture
def backend():
    return "webgpu"


def parts(program):
    return [part.partition(":")[0] for kernel in program.kernels for part in kernel.parts]


def test_a_backward_pass_stores_an_activations_input_and_not_its_steps(unchained):
    def gradient(x, first, second):
        return pt.grad(lambda w: pt.tanh(F.gelu(x @ w, approximate="tanh") @ second).sum())(first)

    x, first, second = normal(64, 8), normal(8, 256) / 3, normal(256, 8) / 16
    assert checked(gradient, x, first, second, tolerance=1e-4).arena_bytes < 3 * 64 * 256 * 4


def test_sums_over_one_tensor_share_a_kernel(gpu):
    program = checked(lambda x, y: (x.sum(0), (x * y).sum(0)), normal(40, 8), normal(40, 8, seed=1))
    assert parts(program) == ["sum"]


def test_the_gradient_of_cross_entropy_takes_the_place_of_the_logits(gpu):
    def gradient(x, weight, labels):
        return pt.grad(lambda x: F.cross_entropy(x @ weight, labels))(x)

    program = checked(gradient, normal(32, 4), normal(4, 200), np.arange(32))
    assert program.arena_bytes < 2 * 32 * 200 * 4


@pytest.mark.parametrize("rows", [[5], [3, 9, 3], [-1, 700]])
def test_a_few_rows_of_state_are_written_where_they_are(gpu, rows):
    expected, new = normal(2, 600, 4), normal(2, len(rows), 4)
    state = pt.asarray(expected)

    @pt.jit
    def write(rows, new):
        state[:, rows] = new
        return state.sum()

    before, total = state.detach(), write(np.array(rows), new)
    if max(rows) >= 600:
        with pytest.raises(pt.IndexingError):
            gpu.synchronize()
    close(before, expected, 0)
    for i, row in enumerate(rows):
        expected[:, row:][:, :1] = new[:, [i]]
    close(state, expected, 0)
    close(total, expected.sum(), 1e-3)
    found = parts(write.program(np.array(rows), new))
    assert "patch" in found and "copy" not in found


def test_a_position_that_moves_before_the_cache_is_read_costs_no_copy_of_the_cache(gpu):
    cache, position = pt.zeros((50, 4)), pt.asarray(0)

    @pt.jit
    def step(row):
        cache[position] = row
        position.assign(position + 1)
        return pt.where(pt.arange(50)[:, None] < position, cache, 0).sum(0)

    for count in (1, 2, 3):
        close(step(normal(4)), count * normal(4))
    assert parts(step.program(normal(4))).count("copy") <= 1


def test_a_layer_of_a_decoder_takes_five_launches(unchained):
    def launches(layers):
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": layers}
        model = GPT2(GPT2Config(vocab_size=32, n_positions=600, **sizes))
        cache, token = Cache(model, 600), np.array([[3]])
        step = pt.jit(pt.no_grad()(lambda token: model(token, cache)))
        found = [step(token + i).numpy()[0, 0] for i in range(3)]
        close(found, model(np.array([3, 4, 5])).detach(), 1e-4)
        return len(step.program(token).kernels)

    assert launches(3) - launches(2) == 5


def test_small_tensors_share_bindings_where_those_are_dear(backend):
    losses, slots = [], []
    for dear in (False, True):
        with open_engine(backend, limits={"dear_bindings": dear}):
            step, batch = pt.jit(trainer(6, 5, 3)[2]), (normal(4, 6), np.arange(4) % 3)
            losses.append([step(*batch).item() for _ in range(3)])
            slots.append(sum(k.source.count("var<storage") for k in step.program(*batch).kernels))
    assert losses[0] == losses[1] and slots[1] < slots[0]


def test_a_factor_with_no_plain_strides_is_stored_once_for_all_readers(backend, monkeypatch):
    def layer(q, weight):
        heads = F.scaled_dot_product_attention(q, q, q)
        joined = pt.moveaxis(heads, 1, 2).reshape(10, 12)
        return joined @ weight, joined.T @ joined, heads * 2

    monkeypatch.setattr(sys.modules["polytape._compiler.arrange"], "_LARGE", 1)
    inputs = normal(2, 3, 5, 4).astype(np.float16), normal(12, 6).astype(np.float16)
    # The layout is chosen for tensor cores, and a CPU's schedules then do without them.
    with open_engine(backend, limits={"tensor_cores": True, "cpu": True}):
        assert sum("laid_out" in x for x in parts(checked(layer, *inputs, tolerance=1e-2))) == 1


def test_work_beyond_both_axes_of_the_grid_takes_several_launches(backend):
    with open_engine(backend, limits={"grid": 2, "threads": 4}):
        assert len(checked(lambda x: x * 2, normal(37)).kernels) > 1
