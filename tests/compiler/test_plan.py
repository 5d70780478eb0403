"""Planning without a driver, and loading what the driver refuses."""

import numpy as np
import pytest

import polytape as pt
from polytape.plugin import DeviceSpec, plan
from tests.support import ROOT, UNCHAINED, batch, close, normal, open_engine, python, trainer

WITHOUT_DRIVERS = """
import sys

for name in ("cuda", "cupy", "nvmath", "pyopencl", "wgpu"):
    sys.modules[name] = None  # Importing it now fails.
import polytape as pt
from polytape.plugin import plan
from tests.support import batch, saved_spec, trainer

tape = pt.jit(trainer(784, 256, 10)[2]).tape(*batch(128, 784, 10))
for name, keyword in (("cuda", "__global__"), ("opencl", "kernel "), ("webgpu", "@compute")):
    launches = plan(tape, saved_spec(f"h100-{name}"), strict=True).dispatches
    assert launches and all(keyword in launch.code.text for launch in launches), name
"""


def test_a_plan_is_made_with_no_driver_installed():
    done = python("-c", WITHOUT_DRIVERS, path=ROOT)
    assert done.returncode == 0 and not done.stderr, done.stderr


def test_the_plan_for_a_saved_spec_is_what_the_engine_runs(backend):
    with open_engine(backend) as engine:
        tape = pt.jit(trainer(6, 20, 3)[2]).tape(*batch(9, 6, 3))
        expected = [kernel.source for kernel in engine.compile(tape).kernels]
    found = plan(tape, DeviceSpec.from_json(engine.limits.to_json()))
    assert [dispatch.code.text for dispatch in found.dispatches] == expected


def test_bad_arguments_are_named():
    tape = pt.jit(pt.exp).tape(normal(4))
    with pytest.raises(pt.ArgumentError, match="a Tape and a DeviceSpec, but got Tape and str"):
        plan(tape, "cuda")
    with pytest.raises(pt.DeviceError, match=r"'reference'.*cuda, webgpu, opencl"):
        plan(tape, DeviceSpec(backend="reference"))
    with pytest.raises(pt.ArgumentError, match="no candidate is called 'best'; this tape has: map"):
        plan(tape, DeviceSpec(backend="webgpu"), candidate="best")


def test_what_the_spec_cannot_run_is_a_host_step_unless_strict(caplog):
    tape, spec = pt.jit(pt.exp).tape(np.ones(4)), DeviceSpec(backend="webgpu", dtypes={"float32"})
    assert [step.name for step in plan(tape, spec).host_steps] == ["exp"]
    assert "exp cannot run on the device" in caplog.text
    with pytest.raises(pt.UnsupportedError, match="no float64"):
        plan(tape, spec, strict=True)


def test_a_refused_kernel_gives_way_to_the_next_candidate(backend, caplog):
    refused = set()

    def refusing(device):
        compile = device.compile

        def compile_others(sources, cache):
            if not refused.isdisjoint(source.name for source in sources):
                raise pt.CompileError("too many registers")
            return compile(sources, cache)

        device.compile = compile_others
        return device

    x = normal(4, 64)
    tape = pt.jit(lambda x: x.sum(1)).tape(x)
    with open_engine(backend, limits=UNCHAINED, wrap=refusing) as engine:
        default = plan(tape, engine.limits)
        refused.add(default.dispatches[0].code.name)
        program = engine.compile(tape)
        close(program(x), x.sum(1))
        assert program.kernels[0].parts == (f"sum: {default.candidates[1]}",)
        assert f"{default.candidates[0]} was refused: too many registers" in caplog.text
        with pytest.raises(pt.CompileError, match="too many registers"):
            engine.compile(tape, candidate=default.candidates[0])
