"""Runs on each device what the passes' tests only plan, and checks the results."""

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.graph import layout
from polytape.plugin import Costs
from polytape_models import GPT2, Cache, GPT2Config
from polytape_nvidia import matrix_units
from tests.compiler.programs import PROGRAMS, merged_heads
from tests.compiler.support import checked
from tests.support import UNCHAINED, batch, close, normal, open_engine, slow_if, trainer


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fused_program_gives_the_reference_s_results(gpu, name):
    checked(*PROGRAMS[name], tolerance=1e-4 if name == "activation gradient" else 1e-5)


def test_a_chain_of_matmuls_in_two_buffers(unchained):
    def chain(x, w):
        for _ in range(50):
            x = x @ w
        return x

    checked(chain, normal(64, 64, seed=1), np.linalg.qr(normal(64, 64))[0], tolerance=1e-4)


def test_state_is_read_before_it_is_updated_in_place(gpu):
    state = pt.asarray(normal(32, 32))
    step = pt.jit(lambda x: ((x @ state).sum(), state.assign(state * 0.5))[0])
    close(step(normal(32, 32, seed=1)), (normal(32, 32, seed=1) @ normal(32, 32)).sum(), 1e-4)
    close(state, normal(32, 32) * 0.5)


def test_hoisted_work_runs_again_when_its_state_changes(gpu):
    a, b = pt.asarray(normal(24, 24)), pt.asarray(normal(24, 24, seed=1))
    function, double = pt.jit(lambda x: x @ (a @ b)), pt.jit(lambda: a.assign(a * 2))
    x = normal(3, 24)
    program = function.program(x)
    assert program.kernels[0].prologue
    for change in (lambda: None, lambda: None, double, lambda: b.assign(1), program.profile):
        change()
        close(function(x), x @ a.numpy() @ b.numpy(), 1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_recurrent_layer(unchained):
    layer, x, gradient = pt.nn.GRU(3, 4), normal(30, 2, 3), normal(30, 2, 4)

    def backward(x):
        return pt.grad(layer(x)[0], layer.weight_ih_l0, gradient=gradient)

    found = pt.jit(backward)(x).numpy()
    with pt.Engine("reference") as reference:
        layer.to(reference)
        close(found, backward(x), 1e-4)


@pytest.mark.parametrize("rows", [[5], [3, 9, 3], [-1, 700]])
def test_a_few_rows_of_state_are_written_in_place(gpu, rows):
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


def test_a_position_may_advance_before_the_cache_is_read(gpu):
    cache, position = pt.zeros((50, 4)), pt.asarray(0)

    @pt.jit
    def step(row):
        cache[position] = row
        position.assign(position + 1)
        return pt.where(pt.arange(50)[:, None] < position, cache, 0).sum(0)

    for count in (1, 2, 3):
        close(step(normal(4)), count * normal(4))


@pytest.mark.parametrize("size", [slow_if(size != 3, size) for size in (1, 3, 8)])
def test_decoding_a_batch_gives_the_logits_of_the_whole_text(backend, size):
    tokens = np.random.default_rng(0).integers(32, size=(size, 3))
    with open_engine(backend, limits=UNCHAINED):
        model = GPT2(GPT2Config(vocab_size=32, n_positions=5000, n_embd=64, n_head=4, n_layer=2))
        cache = Cache(model, 5000, size)
        step = pt.jit(pt.no_grad()(lambda token: model(token, cache)))
        found = np.concatenate([step(tokens[:, [i]]).numpy() for i in range(3)], 1)
        with pt.Engine("reference") as host:
            close(found, model.to(host)(tokens).detach(), 1e-4)


def test_slabs_do_not_change_the_results():
    losses = []
    for seconds in (0, 1e-6):
        with open_engine("webgpu", limits={"costs": Costs(binding_seconds=seconds)}):
            step = pt.jit(trainer(6, 5, 3)[2])
            losses.append([step(*batch(4, 6, 3)).item() for _ in range(3)])
    assert losses[0] == losses[1]


def test_all_readers_get_the_contiguous_copy_of_a_gemm_operand(monkeypatch):
    monkeypatch.setattr(layout, "_MIN_MULTIPLICATIONS", 1)
    inputs = normal(2, 3, 5, 4).astype(np.float16), normal(12, 6).astype(np.float16)
    # The layout is chosen for matrix units, which the CPU templates then do not use.
    with open_engine("webgpu", limits={"matrix_units": matrix_units("sm_80"), "cpu": True}):
        program = checked(merged_heads, *inputs, tolerance=1e-2)
        assert sum("laid_out" in part for k in program.kernels for part in k.parts) == 1


def test_work_beyond_both_axes_of_the_grid_takes_several_launches():
    with open_engine("webgpu", limits={"grid": 2, "threads": 4}):
        assert len(checked(lambda x: x * 2, normal(37)).kernels) > 1
