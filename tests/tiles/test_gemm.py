"""The pipelined GEMM, for each way in which its operands reach their tiles."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._templates.gemm import select
from polytape.nn import functional as F
from tests.tiles.support import check_candidates, halves

PIPELINED = "pipelined", "pingpong", "cooperative"


def image_layer(x, weight):
    """A 3 by 3 convolution of a channels-last image, written as a matmul of its windows."""
    windows = F.unfold(pt.permute_dims(x, (0, 3, 1, 2)), 3, padding=1)
    windows = pt.permute_dims(windows.reshape(len(x), x.shape[-1], 9, -1), (0, 3, 2, 1))
    return F.relu(windows.reshape(-1, weight.shape[1]) @ weight.T)


CASES = {
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(150, 136), (72, 136), (72,)]),
    "residual": (lambda x, w, r: x @ w + r, [(70, 200), (200, 104), (70, 104)]),
    "transposed": (lambda x, w: x.T @ w, [(90, 72), (90, 40)]),
    "batched": (lambda x, w: pt.permute_dims(x, (0, 2, 1, 3)) @ w, [(2, 33, 3, 24), (3, 24, 16)]),
    "odd": (lambda x, w, b: x @ w + b, [(67, 75), (75, 35), (35,)]),
    "even": (lambda x, w: (x @ w.T).astype(pt.float32) * 2, [(40, 68), (44, 68)]),
    "windows": (image_layer, [(2, 7, 6, 16), (24, 144)]),
    "split": (lambda x, w: x.T @ w, [(1540, 16), (1540, 24)]),
    "odd-split": (lambda x, w: x @ w.T, [(17, 1544), (19, 1544)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_best_configurations_match_the_reference(tensor_cores, monkeypatch, case):
    monkeypatch.setattr(select, "_PIPELINED", 2)
    function, shapes = CASES[case]
    inputs = halves(*shapes, dtype="bfloat16" if case == "residual" else "float16")
    names = check_candidates(tensor_cores, function, inputs, PIPELINED)
    assert "split" not in case or any(name.endswith("split") for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["rows", "columns", "windows"])
def test_every_configuration_matches_the_reference(tensor_cores, monkeypatch, layout):
    monkeypatch.setattr(select, "_PIPELINED", 100)
    function, shapes = {
        "rows": (lambda x, w: x @ w.T, [(530, 136), (264, 136)]),
        "columns": (lambda x, w: x.T @ w, [(520, 136), (520, 200)]),
        "windows": CASES["windows"],
    }[layout]
    check_candidates(tensor_cores, function, halves(*shapes), PIPELINED)


def test_tiles_in_a_last_short_band_are_all_computed(tensor_cores, monkeypatch):
    monkeypatch.setattr(select, "_PIPELINED", 1)
    monkeypatch.setattr("polytape._templates.gemm.pipelined._BAND_ROWS", 256)
    check_candidates(tensor_cores, pt.matmul, halves((330, 16), (16, 520)), PIPELINED)


def test_padding_does_not_turn_an_infinity_into_nan(tensor_cores):
    a, b = np.ones((19, 72), np.float16), np.ones((72, 40), np.float16)
    a[-1, -1], b[-1, 0], a[3, 5] = np.inf, np.inf, np.nan
    check_candidates(tensor_cores, pt.matmul, [a, b], PIPELINED)


SKINNY = {
    "rows": (lambda x, w, r: F.silu(x @ w.T) + r, [(3, 512), (40, 512), (3, 40)]),
    "columns": (lambda w, x: w @ x.T, [(150, 264), (21, 264)]),
    "norm": (lambda x, w, g: F.rms_norm(x, (328,), g) @ w.T, [(3, 328), (40, 328), (328,)]),
    "rounds": (lambda x, w: x @ w.T, [(9, 4360), (17, 4360)]),
}


@pytest.mark.parametrize("case", SKINNY)
def test_skinny_gemms_match_the_reference(tensor_cores, case):
    function, shapes = SKINNY[case]
    check_candidates(tensor_cores, function, halves(*shapes), "skinny")


@pytest.mark.parametrize(
    ("rows", "prefix"), [(1, "skinny-16x8"), (5, "skinny-16x8"), (70, PIPELINED)]
)
def test_quantized_weights_run_on_the_matrix_unit(tensor_cores, monkeypatch, rows, prefix):
    monkeypatch.setattr(select, "_PIPELINED", 1)
    layer = nn.quantize(nn.Sequential(nn.Linear(1280, 24)), "int4").to(pt.float16)
    check_candidates(tensor_cores, layer, halves((rows, 1280)), prefix)
