import json

import pytest

import polytape as pt
from tests.support import BACKENDS, batch, python, trainer


@pytest.fixture
def polytape(tmp_path):
    environment = {"POLYTAPE_CACHE_DIR": str(tmp_path / "cache")}
    return lambda *arguments: python("-m", "polytape", *arguments, cwd=tmp_path, env=environment)


def test_devices_lists_every_backend_with_devices_or_a_remedy(polytape):
    report = json.loads(polytape("devices", "--json").stdout)
    assert {entry["backend"] for entry in report["backends"]} == set(BACKENDS)
    assert all(bool(entry["devices"]) != bool(entry["problem"]) for entry in report["backends"])
    text = polytape("devices").stdout
    assert all(name in text for name in BACKENDS)


@pytest.mark.slow
def test_the_demo_learns_and_every_device_agrees(polytape, engine, tmp_path):
    done = polytape("demo", "--device", engine.device.id, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"] == engine.device.id and 0.96 <= report["accuracy"] <= 1
    assert {row["device"] for row in report["table"]} == {info.id for info in pt.devices()}
    assert all(row["agrees"] for row in report["table"])
    assert pt.load(tmp_path / "digits.tape").arguments == ("images", "labels")


def test_inspect_decodes_compiles_and_profiles(polytape, gpu, tmp_path):
    pt.jit(trainer(4, 3)[2]).tape(*batch(8, 4, 3)).save(tmp_path / "a b.tape")
    assert "cross_entropy(" in polytape("inspect", "a b.tape").stdout
    options = ("--device", gpu.device.id, "--profile", "--source")
    report = json.loads(polytape("inspect", "a b.tape", *options, "--json").stdout)
    assert report["arguments"][0] == {"name": "x", "shape": [8, 4], "dtype": "float32"}
    assert all(k["seconds"] > 0 and k["name"] in k["source"] for k in report["kernels"])
    text = polytape("inspect", "a b.tape", "--device", gpu.device.id, "--trace", "t.json").stdout
    assert "of floor" in text and "from support.py:" in text
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_cache_reports_and_clears(polytape, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"{'0' * 64}.entry").write_bytes(bytes(10))
    assert json.loads(polytape("cache", "--json").stdout)["bytes"] == 10
    assert "0 entries" in polytape("cache", "--clear").stdout


def test_conform_writes_its_counts(polytape, tmp_path):
    done = polytape(
        "conform", "-k", "op/relu/float32 and not fused", "--jobs", "2", "--json", "out.json"
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 0 and (report["passed"], report["failed"], report["skipped"]) == (
        6,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("inspect", "missing.tape"), "missing.tape"),
        (("inspect", __file__), "not a tape"),
        (("demo", "--device", "abacus"), "choose one of"),
        (("conform", "-k", "nonsense"), "no case matches"),
    ],
)
def test_a_failure_is_one_line(polytape, arguments, message):
    done = polytape(*arguments)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert message in done.stderr.lower() or message in done.stderr
