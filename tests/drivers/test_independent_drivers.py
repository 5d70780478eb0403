"""Runs the conformance suite on drivers other than CI's two. `tox -e drivers` installs them."""

import json
import os
import shutil
from pathlib import Path

from tests.conformance.test_backends import QUICK
from tests.stand_ins import browser, tint
from tests.support import ROOT, python

CONDA = Path(os.environ.get("POLYTAPE_TEST_DRIVERS", ROOT / ".tox/conda-drivers"))
SAMPLE = " or ".join(QUICK)
# Oclgrind interprets kernels, and so gets small ones. It lacks what the random ones need.
OCLGRIND_SAMPLE = " or ".join(
    f"op/{name}/float32/{mode}"
    for name in ("add", "sum", "softmax", "cumulative_sum", "gather")
    for mode in ("fused", "limited")
)


def conform(tmp_path, device, cases, *, module="polytape", programs=12, **environment):
    """Return the name and the driver of the device, once all of the cases have passed on it."""
    file, jobs = tmp_path / "report.json", os.cpu_count()
    options = "--device", device, "-k", cases, "--programs", programs, "--jobs", jobs
    command = "-m", module, "conform", *options, "--json", file
    done = python(*command, env=environment, cwd=ROOT, timeout=3 * 3600)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(file.read_text())
    assert all("float64" in x["message"] or "complex128" in x["message"] for x in skipped(report))
    return f"{report['name']} {report['driver']}"


def skipped(report):
    return [case for case in report["cases"] if case["status"] == "skipped"]


def test_current_lavapipe_passes_every_case(tmp_path):
    (icd,) = CONDA.glob("share/vulkan/icd.d/lvp_icd*.json")
    assert "llvmpipe" in conform(tmp_path, "webgpu", "", programs=100, VK_DRIVER_FILES=str(icd))


def test_swiftshader_passes_a_sample(tmp_path):
    icd = Path(os.environ.get("POLYTAPE_TEST_CHROMIUM", "/usr/lib/chromium"))
    icd /= "vk_swiftshader_icd.json"
    assert icd.exists(), "SwiftShader comes with Chromium: apt install chromium"
    assert "SwiftShader" in conform(tmp_path, "webgpu", SAMPLE, VK_DRIVER_FILES=str(icd))


def test_intels_opencl_passes_a_sample(tmp_path):
    found = {"OCL_ICD_VENDORS": CONDA / "etc/OpenCL/vendors", "LD_LIBRARY_PATH": CONDA / "lib"}
    assert "Intel" in conform(tmp_path, "opencl", SAMPLE, **{k: str(v) for k, v in found.items()})


def test_oclgrind_sees_no_invalid_access_and_no_data_race(tmp_path):
    assert shutil.which("oclgrind"), "apt install oclgrind"
    (library,) = Path(shutil.which("oclgrind")).parents[1].glob("lib/**/liboclgrind-rt-icd.so")
    (tmp_path / "oclgrind.icd").write_text(str(library))
    log = tmp_path / "oclgrind.log"
    options = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": str(log)}
    found = conform(tmp_path, "opencl", OCLGRIND_SAMPLE, OCL_ICD_VENDORS=str(tmp_path), **options)
    assert "Oclgrind" in found and log.read_text() == ""


def test_the_fast_math_stand_in_passes_every_case(tmp_path):
    conform(tmp_path, "fastmath", "", module="tests.stand_ins", programs=100)


def test_tint_accepts_the_kernels_of_every_case(tmp_path):
    (kernels := tmp_path / "kernels").mkdir()
    keep = {browser.FOLDER: str(kernels)}
    conform(tmp_path, "browser", "", module="tests.stand_ins", programs=100, **keep)
    assert len(list(kernels.iterdir())) > 1000 and tint.refused(kernels) == {}
