import json
import sys

import numpy as np
import onnx
import pytest

import polytape as pt
from polytape._cli import main
from tests.onnx.support import parse
from tests.support import close, normal, python

TEXT = """g (float[batch, 4] x, int64[1] shape) => (float[n] "out/flat", float[batch, 4] file) {
    file = MatMul(x, weight)
    "out/flat" = Reshape(file, shape)
}"""
WEIGHT, X = normal(4, 4), normal(3, 4)
INPUTS = "--input x=x.npy --input shape=shape.npy"


@pytest.fixture
def polytape(tmp_path, monkeypatch, capsys, reference):
    """Run a command in this process, and return its output or its error message."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(TEXT, weight=WEIGHT), "m.onnx")
    pt.jit(lambda x: (x + 1, {"low": x.astype("bfloat16")})).tape(X).save("t.tape")
    np.save("x.npy", X)
    np.save("shape.npy", np.array([-1]))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["polytape", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or capsys.readouterr().out

    return run


def test_run_writes_a_models_outputs_by_name(polytape, engine):
    report = json.loads(
        polytape(f"run m.onnx {INPUTS} --output o.npz --device {engine.device.id} --json")
    )
    assert report["device"] == engine.device.id
    assert report["outputs"][0] == {"name": "out/flat", "shape": [12], "dtype": "float32"}
    with np.load("o.npz") as found:
        close(found["file"], X @ WEIGHT)
        close(found["out/flat"], (X @ WEIGHT).ravel())


def test_inspect_lists_the_kernels_of_a_dynamic_tape(polytape, gpu):
    pt.jit(lambda x: x * 2, dynamic={"x": ["rows"]}).tape(X).save("d.tape")
    report = json.loads(polytape(f"inspect d.tape --device {gpu.device.id} --json"))
    assert report["arguments"][0]["shape"] == ["rows", 4] and len(report["kernels"]) == 1


def test_run_names_a_tapes_outputs_by_position(polytape):
    assert "output.1.low: bfloat16[3, 4]" in polytape("run t.tape -i x=x.npy -o o.npz")
    with np.load("o.npz") as found:
        close(found["output.0"], X + 1)
        assert found["output.1.low"].tolist() == X.astype(pt.bfloat16).astype(float).tolist()


def test_a_converted_tape_keeps_its_names_and_runs_without_onnx(polytape, tmp_path):
    said = polytape("convert m.onnx --shape x=3,4 --input shape=shape.npy")
    assert "m.tape, which takes (x: float32[batch, 4])" in said and "the given shape" in said
    report = json.loads(polytape(f"convert m.onnx {INPUTS} --output n.tape --json"))
    assert report["fixed"] == ["shape"] and pt.load("n.tape").state[0].name == "weight"
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "onnx.py").write_text("raise ImportError('hidden')")
    done = python("-m", "polytape", "run", "m.tape", "-i", "x=x.npy", "-o", "o.npz", path=hidden)
    assert done.returncode == 0, done.stderr
    with np.load("o.npz") as found:
        close(found["file"], X @ WEIGHT)
    done = python("-m", "polytape", "convert", "m.onnx", path=hidden)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "onnx cannot be imported (hidden). Install the onnx extra" in done.stderr


def test_inspect_summarizes_a_model_or_lists_its_tape(polytape):
    assert "input 'x': float32[batch, 4]" in polytape("inspect m.onnx")
    assert json.loads(polytape("inspect m.onnx --json"))["nodes"] == {"MatMul": 1, "Reshape": 1}
    assert "state 'weight'" in polytape(f"inspect m.onnx {INPUTS}")


def test_inspect_lists_the_ops_of_a_refused_model(polytape):
    onnx.save(parse("g (float[2, 2] x) => (float y) { z = Relu(x) y = Det(z) }"), "d.onnx")
    report = json.loads(polytape("inspect d.onnx --json"))
    assert report["nodes"] == {"Relu": 1, "Det": 1} and "Det" in report["refused"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx -i x=x.npy", "needs the value of 'shape': pass --input"),
        (f"run m.onnx {INPUTS} -o x.npy", "must be a .npz file, not x.npy"),
        (f"convert m.onnx {INPUTS} -o m.onnx", "--output must be a .tape file"),
        ("convert t.tape", "would replace t.tape itself"),
        (f"convert m.onnx --shape x={10**20},4", "the input 'x' cannot be"),
        (f"run m.onnx {INPUTS} -i z=x.npy", "no input 'z'"),
        (
            "run m.onnx -i x=shape.npy -i shape=shape.npy",
            "'x' must be float32[batch, 4], but got int64",
        ),
        ("run t.tape", "pass --input x=FILE.npy"),
        ("run t.tape -i x=x.npy -i z=x.npy", "no input 'z'"),
        ("run t.tape -i x=x.npy -i x=x.npy", "given twice"),
        ("run t.tape -i x=shape.npy", "recorded as float32[3, 4]"),
        ("run t.tape -i x.npy", "NAME=FILE.npy"),
        ("run t.tape -i x=absent.npy", "absent.npy"),
        ("run t.tape -i x=short.npy", "short.npy is not a complete .npy file"),
        ("run t.tape -i x=m.onnx", "m.onnx is not a complete .npy file"),
        ("run t.tape -i x=objects.npy", "allow_pickle=False"),
        ("run t.tape -i x=words.npy", "words.npy holds <U1"),
        ("run t.tape -i x=x.npy -o absent/o.npz", "absent/o.npz"),
        ("run absent.onnx", "absent.onnx"),
        ("run short.onnx", "short.onnx: it is truncated"),
        ("inspect short.onnx", "short.onnx: it is truncated"),
        ("inspect m.onnx --profile", "needs an example or the shape of 'x'"),
        ("convert m.onnx", "needs an example or the shape of 'x' (float32[batch, 4])"),
        ("convert m.onnx --shape x=3,4 --shape shape=1", "give its value"),
        ("convert m.onnx --shape x=3,-4", "--shape takes sizes"),
        ("convert t.tape --shape x=3,4", "t.tape has fixed shapes"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(polytape, tmp_path, line, message):
    np.save("objects.npy", np.array([{}], object))
    np.save("words.npy", np.array(["a"]))
    for whole, short in (("x.npy", "short.npy"), ("m.onnx", "short.onnx")):
        (tmp_path / short).write_bytes((tmp_path / whole).read_bytes()[:-20])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    said = polytape(line)
    assert message in said and "Error: " in said and "\n" not in said
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
