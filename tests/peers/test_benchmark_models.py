"""The benchmarks that need PyTorch, at a tiny size: the ONNX exports, and PyTorch as a peer."""

import pytest
import torch

import polytape as pt
from benchmarks import problems
from benchmarks.contender import entries, open_contender
from benchmarks.device_lock import DeviceLock
from benchmarks.measure import checked_step
from benchmarks.workloads import WORKLOADS

SHRINK = 64
pytestmark = pytest.mark.filterwarnings("ignore")  # Warnings from the exporter.


@pytest.fixture(autouse=True)
def restored():
    """A contender sets the current engine, or PyTorch's gradient mode."""
    before = pt.current_engine()
    with torch.enable_grad():
        yield
    pt.use(before)


def check(who, name, problem):
    checked_step(open_contender(who, WORKLOADS[name], DeviceLock()), problem)


@pytest.mark.parametrize("name", [name for name, x in WORKLOADS.items() if x.needs])
def test_an_export_passes_its_check_and_fails_it_on_another_input(name):
    problem = problems.make(name, SHRINK, "torch:plain")
    check("polytape:reference", name, problem)
    check("torch:cpu", name, problem)
    problem.given.arrays[0].fill(0)
    with pytest.raises(ArithmeticError, match="relative error"):
        check("polytape:reference", name, problem)


@pytest.mark.parametrize(
    "name", [name for name, x in WORKLOADS.items() if entries("torch:cpu", name) and not x.needs]
)
def test_pytorch_computes_the_same_step_as_polytape(name):
    check("torch:cpu", name, problems.make(name, SHRINK, "polytape:reference"))


def test_causal_prefill_matches_prefill_under_the_cache_mask():
    problem = problems.make("llama-prefill", SHRINK, "torch:plain")
    check("torch:cpu:causal", "llama-prefill", problem)
