"""`polytape doctor` reports on a device, whatever the device does."""

import json
from pathlib import Path

import pytest

import polytape as pt
from polytape.plugin import DeviceInfo
from polytape_conformance import _checkup, _suite
from tests.support import install, open_engine, python


@pytest.fixture
def faulty(examples, tmp_path):
    install(tmp_path, "faulty", Path(__file__).with_name("faulty.py").read_text())
    return {"cwd": tmp_path, "path": examples}


def doctor(device, *arguments, seconds=1, **options):
    command = "doctor", "--device", device, "--seconds", seconds, *arguments
    return python("-m", "polytape", *command, **options)


def test_each_of_its_selections_names_cases():
    parts = [part for ids in _checkup._CASES for part in ids.split(" or ")]
    assert [part for part in parts if not _suite.cases(part, 1)] == []


@pytest.mark.slow
def test_the_report_names_the_device_and_hides_the_home_folder(backend, tmp_path):
    with open_engine(backend) as engine:
        info, limits = engine.device, engine.limits
    done = doctor(backend, env={"HOME": str(tmp_path), "POLYTAPE_X": str(tmp_path / "x")})
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert (lines[0], *lines[-2:]) == ("```", "Result: no fault found", "```")
    assert f"Checked: {info.id}, {info.name} ({info.kind}), {info.driver}" in lines
    assert f"threads={limits.threads}" in done.stdout and "Set: POLYTAPE_X=~/x" in lines


def test_without_a_gpu_it_checks_a_device_that_runs_kernels(monkeypatch):
    monkeypatch.delenv("POLYTAPE_DEVICE")
    found = [DeviceInfo("a", 0, "", "software"), DeviceInfo("reference", 0, "", "host")]
    monkeypatch.setattr(pt, "devices", lambda: found)
    assert _checkup._default_device() == "a:0"
    found.append(DeviceInfo("b", 0, "", "integrated"))
    assert _checkup._default_device() is None


@pytest.mark.slow
def test_a_device_that_does_not_open_is_reported_with_those_that_do():
    done = doctor("nothing", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"], report["device"]) == (1, False, None)
    assert "no backend is called 'nothing'" in report["error"]
    assert "reference" in [backend["backend"] for backend in report["backends"]]


@pytest.mark.slow
def test_a_wrong_result_is_reported_with_the_command_that_repeats_it(faulty):
    done = doctor("faulty:dropped_nan", seconds=8, **faulty)
    assert done.returncode == 1 and "Result: FAULTY" in done.stdout
    assert "-k edge/computed-nans" in done.stdout.split("repeat it with")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("os.abort()", "crashed the process"), ("time.sleep(600)", "did not finish in 5 seconds")],
    ids=["crash", "hang"],
)
def test_a_driver_that_crashes_or_hangs_is_reported(tmp_path, fault, words):
    plugin = f"""
        import os, time
        from polytape.plugin import DeviceInfo, hookimpl
        from polytape_conformance import _checkup

        POLYTAPE_API, _checkup.STEP_SECONDS = 1, 5

        class Backend:
            name = "broken"
            devices = lambda self: [DeviceInfo("broken", 0, "Broken", "software")]
            open = lambda self, info: {fault}

        @hookimpl
        def polytape_backends():
            return [Backend()]
    """
    install(tmp_path, "broken", plugin)
    done = doctor("broken", path=tmp_path)
    assert done.returncode == 1 and f"ERROR: opening the device {words}" in done.stdout, done
