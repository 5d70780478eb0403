"""The example plugins, as pip installs them."""

import shutil

import pytest

from tests.support import ROOT, code_of, python

FOLDER = ROOT / "plugins" / "examples"


@pytest.mark.parametrize("name", ["ops", "c_backend", "compiler_hooks"])
def test_the_guide_runs(examples, engines, name):
    engines("webgpu")
    done = python("-c", code_of(FOLDER / name / "README.md"), path=examples)
    assert done.returncode == 0 and not done.stderr, done.stderr


@pytest.mark.slow
def test_the_ops_conform_on_each_backend(examples, engine):
    arguments = ("conform", "--device", engine.device.id, "-k", "op/squash/ or op/blur/")
    done = python("-m", "polytape", *arguments, path=examples)
    assert "35 passed, 0 failed, 0 skipped" in done.stdout, done.stdout


def test_the_expression_fuses_and_the_kernel_runs_on_the_example_backend(examples):
    code = """
import numpy as np, polytape as pt
from polytape_example_ops import blur, squash
pt.use(pt.Engine("c", strict=True))
x = np.eye(4, dtype=np.float32)
print(len(pt.jit(lambda x: squash(x @ x) + 1).program(x).kernels), blur(x[0]).tolist())
"""
    assert python("-c", code, path=examples).stdout == "1 [0.5, 0.25, 0.0, 0.25]\n"


def test_the_candidate_conforms(examples):
    cases = "candidates and /add/ or candidates and /overlay/ or candidates and /take/"
    done = python("-m", "polytape", "conform", "--device", "c", "-k", cases, path=examples)
    assert "3 passed, 0 failed" in done.stdout and "left out" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "options", "summary"),
    [
        ("c_backend/test_backend.py", (), "33 passed"),
        ("ops/test_ops.py", ("--conform-device", "c", "--conform-device", "cpu"), "70 passed"),
        ("ops/test_ops.py", ("--conform-cases", "op/nothing/"), "no conformance case matches"),
        ("ops/test_ops.py", ("--conform-device", "abacus"), "no backend is called 'abacus'"),
    ],
)
def test_the_pytest_plugin_serves_another_repository(examples, tmp_path, file, options, summary):
    shutil.copy(FOLDER / file, tmp_path)
    done = python("-m", "pytest", "-q", *options, cwd=tmp_path, path=examples)
    assert summary in done.stdout, done.stdout
    assert (done.returncode == 0) == summary.endswith("passed")
