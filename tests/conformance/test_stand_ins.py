"""A sample of the suite under fast math, and planned for a browser. `tox -e drivers` runs all."""

import pytest

from tests.stand_ins import browser, tint
from tests.support import ROOT, open_engine, python, require, slow_if

ORDER = "edge/arithmetic-keeps-its-order"
FUNCTIONS = "exp log log1p tanh erf sin pow atan2 divide remainder hypot sqrt maximum less"
FAST_MATH = {
    "order": f"{ORDER} or edge/computed-nans",
    "edges": "edge/constants or edge/exact-quotients or edge/nan-in or edge/cancellation "
    "or edge/masked-garbage or edge/overflow-inside-a-function",
    "functions": " or ".join(f"op/{name}/float32/fused" for name in FUNCTIONS.split()),
    "layers": "op/softmax/float32/fused or op/attention/float32/fused or op/gelu/float32/gradient "
    "or op/astype/float16/fused or program/",
}
TEMPLATES = "sum matmul attention cumulative_sum argsort softmax"
BROWSER = {
    "decoding": "edge/masked-garbage or edge/decoder-layer",
    "templates": " or ".join(f"op/{name}/float32/replayed" for name in TEMPLATES.split()),
    "integers": "op/floor_divide/int64/fused or op/astype/int64/fused or op/add/int8/fused "
    "or edge/literals or edge/widening",
}


def conform(device, cases, **environment):
    arguments = "conform", "--device", device, "-k", cases, "--programs", 4
    return python("-m", "tests.stand_ins", *arguments, cwd=ROOT, env=environment)


@pytest.fixture
def with_tint():
    if not tint.is_installed():
        require("tint", tint.MISSING)


@pytest.mark.parametrize("name", [slow_if(name != "order", name) for name in FAST_MATH])
def test_a_sample_passes_under_fast_math(name):
    open_engine("opencl").close()
    done = conform("fastmath", FAST_MATH[name])
    assert done.returncode == 0 and " 0 failed, 0 skipped" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_stand_in_erases_a_masked_sum_unless_the_self_test_has_it_guarded():
    open_engine("opencl").close()
    done = conform("fastmath", ORDER, POLYTAPE_SELF_TEST="off")
    assert "is 0.0 and should be 1.0" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", BROWSER)
def test_a_sample_passes_with_a_browsers_limits_and_tint_accepts_it(name, tmp_path, with_tint):
    open_engine("webgpu").close()
    done = conform("browser", BROWSER[name], **{browser.FOLDER: str(tmp_path)})
    assert done.returncode == 0 and " 0 failed, 0 skipped" in done.stdout, done.stdout + done.stderr
    assert any(tmp_path.iterdir()) and tint.refused(tmp_path) == {}


def test_tint_refuses_what_wgpu_lets_pass(tmp_path, with_tint):
    main = "@compute @workgroup_size({}) fn main(@builtin(local_invocation_index) i: u32) {{ {} }}"
    kernels = {
        "valid": main.format(64, "workgroupBarrier();"),
        "uniform control flow": main.format(64, "if (i < 1) { workgroupBarrier(); }"),
        "subgroups": main.format(64, "let x = subgroupShuffleXor(i, 1u);"),
        "exceeds the maximum": main.format(512, ""),
    }
    for name, text in kernels.items():
        (tmp_path / name).write_text(text)
    refused = tint.refused(tmp_path)
    assert refused.keys() == kernels.keys() - {"valid"}
    assert all(name in message for name, message in refused.items()), refused
