"""Kernels for FXC, whose compile time grows with unrolled code and with loops that it can count."""

import re
from unittest import mock

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.tuning import autotune
from polytape.plugin import DeviceInfo
from polytape_webgpu import _adapters, _spec
from tests.compiler.support import planned
from tests.support import close, normal, open_engine

FXC = {"slow_compiler": True, "subgroup": 1, "chain": 0}


@pytest.mark.parametrize("compiler", ["FXC", "DXC 1.8.2502.8"])
def test_only_fxc_is_a_slow_compiler(compiler):
    info = DeviceInfo("webgpu", 0, "GPU", "discrete", f"D3D12 31.0.101.1, {compiler}, wgpu 0.33.0")
    assert _spec.device_spec(info, _adapters.adapters()[0]).slow_compiler == (compiler == "FXC")


@pytest.mark.parametrize("architecture", ["", "nvidia"])
def test_a_gemm_is_not_unrolled_and_hides_where_its_loops_start(architecture):
    x = np.zeros((2048, 2048), np.float32)
    plan = planned(pt.matmul, x, x, spec="h100-webgpu", architecture=architecture, **FXC)
    (text,) = (dispatch.code.text for dispatch in plan.dispatches)
    assert 0 < text.count("fma(") <= 128  # One for each accumulator.
    assert re.findall(r"for \(var \w+: i32 = (.*?);", text) == ["i32(group.z)"] * 2


def test_independent_gemms_share_a_kernel_rather_than_a_launch():
    def products(a, b, c, d):
        return a @ b, c @ d

    inputs = [np.zeros((64, 64), np.float32) for _ in range(4)]
    assert len(planned(products, *inputs, spec="h100-webgpu", chain=0).dispatches) == 1
    first, second = planned(products, *inputs, spec="h100-webgpu", **FXC).dispatches
    assert first.code.text == second.code.text


def test_a_batch_of_elementwise_bodies_is_small():
    inputs = [np.zeros(64 * n, np.float32) for n in range(1, 13)]
    plan = planned(lambda *xs: tuple(map(pt.exp, xs)), *inputs, spec="h100-webgpu", **FXC)
    assert [len(dispatch.summary.parts) for dispatch in plan.dispatches] == [4, 4, 4]


@pytest.mark.parametrize("tiling", ["128x128x16-8x8", "32x32x64-4x4"])
def test_a_gemm_that_is_not_unrolled_is_right(tiling):
    a, b = normal(37, 150), normal(150, 41)
    with open_engine("webgpu", limits=FXC | {"cpu": False, "cores": 1}) as engine:
        tape = pt.jit(pt.matmul).tape(a, b)
        (name,) = [name for name in engine.compile(tape).candidates if tiling in name]
        close(engine.compile(tape, candidate=name)(a, b), a @ b, 1e-4)


@pytest.mark.parametrize("tune", ["quick", "full"])
def test_only_full_tuning_compiles_other_candidates(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_QUICK_MIN_BYTES", 0)
    monkeypatch.setattr(autotune, "_candidates_to_time", asked := mock.Mock(return_value=[]))
    with open_engine("webgpu", limits=FXC):
        pt.jit(lambda x: x.sum(1), tune=tune).program(normal(4, 64))
    assert asked.called == (tune == "full")
