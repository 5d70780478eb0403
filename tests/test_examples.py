"""Runs the programs in `examples/` as users do.

`POLYTAPE_TEST_EXAMPLES=cuda,webgpu` trains the MNIST example on those devices instead of the
reference.
"""

import gzip
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import polytape as pt
from tests.support import ROOT, python

EXAMPLES = ROOT / "examples"
SMALL = ("--steps", 40, "--batch", 4, "--context", 8, "--width", 8, "--layers", 1)


def example(name, *arguments, **options):
    done = python(EXAMPLES / name, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_resumes_from_a_tape():
    lines = example("train_and_resume.py").splitlines()
    first, second = (float(line.split()[-1]) for line in lines)
    assert second < first < 0.5


@pytest.mark.slow
def test_raw_command_buffers_reach_the_demos_accuracy(engine):
    assert float(example("command_buffers.py", engine.device.id).split()[-1]) >= 0.98


def test_the_spectrogram_shows_both_streams(engine, tmp_path):
    options = ("--seconds", 0.32, "--save", tmp_path / "s.npy", "--device", engine.device.id)
    assert example("live_spectrogram.py", *options).splitlines()[-1] == "20 blocks, 0 dropped"
    picture = np.load(tmp_path / "s.npy")
    assert picture.shape == (10, 256) and (picture[:, :48].argmax(1) == 32).all()
    np.testing.assert_allclose(picture[:, 32], 20 * np.log10(30_000 / 32_768 / 2), atol=0.05)
    np.testing.assert_allclose(48 + picture[:, 48:].argmax(1), 72 + 16 * np.arange(10), atol=1)


def write_idx(folder):
    """Write a tiny MNIST in which each digit is drawn as one bright row."""
    labels = np.arange(60, dtype=np.uint8) % 10
    images = np.zeros((60, 28, 28), np.uint8)
    images[np.arange(60), 2 * labels + 4] = 255
    for name, array in (("images-idx3-ubyte.gz", images), ("labels.idx1-ubyte", labels)):
        data = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        (folder / f"train-{name}").write_bytes(gzip.compress(data) if "gz" in name else data)


@pytest.mark.slow
def test_a_killed_and_resumed_run_matches_an_uninterrupted_one(tmp_path):
    write_idx(tmp_path)
    device = os.environ.get("POLYTAPE_TEST_EXAMPLES", "reference").split(",")[0]
    options = [
        "--idx",
        tmp_path,
        "--steps",
        60,
        "--batch",
        16,
        "--save-every",
        3,
        "--device",
        device,
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert "100.0%" in example("mnist_cnn.py", *options, "--checkpoint", whole, cwd=tmp_path)
    assert (tmp_path / "mnist_loss.png").read_bytes().startswith(b"\x89PNG")

    command = [sys.executable, EXAMPLES / "mnist_cnn.py", *options, "--checkpoint", broken]
    with subprocess.Popen(list(map(str, command)), cwd=tmp_path) as process:
        while not broken.exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(pt.load_safetensors(broken)["losses"]) < 60
    assert "Resumed" in example("mnist_cnn.py", *options, "--checkpoint", broken, cwd=tmp_path)
    found, expected = map(pt.load_safetensors, (broken, whole))
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_the_transformer_learns_a_text_and_continues_it(tmp_path):
    (tmp_path / "a text.txt").write_text("añb\r\n" * 100, "utf-8-sig")
    options = (*SMALL, "--steps", 300, "--plot", "losses.svg")
    output = example("char_transformer.py", "a text.txt", *options, cwd=tmp_path, encoding="utf-8")
    assert output.count("añb\n") > 40 and "<svg" in (tmp_path / "losses.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("char_transformer.py", "missing.txt"), "missing.txt"),
        (("char_transformer.py", "train-images-idx3-ubyte.gz"), "not UTF-8"),
        (("char_transformer.py", "train-labels.idx1-ubyte"), "has 68 characters"),
        (("mnist_cnn.py", "--idx", "elsewhere"), "no train-images-idx3-ubyte"),
    ],
)
def test_bad_input_gives_a_one_line_error(tmp_path, arguments, message):
    write_idx(tmp_path)
    done = python(EXAMPLES / arguments[0], *arguments[1:], cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("device", os.environ.get("POLYTAPE_TEST_EXAMPLES", "reference").split(","))
def test_the_cnn_reaches_96_percent_on_mnist(tmp_path, device):
    output = example("mnist_cnn.py", "--device", device, cwd=tmp_path)
    assert "1000 held-out" in output and float(output.split()[-1].rstrip("%")) >= 96
