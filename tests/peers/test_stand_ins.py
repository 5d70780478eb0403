"""MiniLM matches onnxruntime under fast math, and on a device without 64-bit integers."""

import pytest

from tests.support import ROOT, install_stand_ins, python

COMPARE = """
import sys
import numpy as np, onnxruntime, polytape as pt, polytape_onnx
from huggingface_hub import hf_hub_download

path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
rng, session, errors = np.random.default_rng(0), onnxruntime.InferenceSession(path), []
with pt.Engine(sys.argv[1], strict=True) as engine:
    model = polytape_onnx.load(path, device=engine)
    for lengths in ([9], [32, 20, 7]):
        shape = len(lengths), lengths[0]
        feeds = {
            "input_ids": rng.integers(30522, size=shape),
            "attention_mask": (np.arange(shape[1]) < np.c_[lengths]).astype(np.int64),
            "token_type_ids": rng.integers(2, size=shape),
        }
        (found,), (expected,) = model(feeds).values(), session.run(None, feeds)
        errors.append(abs(found.numpy() - expected).max())
print(np.max(errors))
"""


def largest_error(device, folder, **environment):
    install_stand_ins(folder)
    done = python("-c", COMPARE, device, path=folder, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


@pytest.mark.parametrize("device", ["fastmath", "browser"])
def test_the_downloaded_minilm_matches_onnxruntime(device, tmp_path, record_property):
    error = largest_error(device, tmp_path)
    record_property("error", error)
    assert error <= 1e-4


def test_the_downloaded_minilm_is_wrong_under_fast_math_without_guards(tmp_path, record_property):
    error = largest_error("fastmath", tmp_path, POLYTAPE_SELF_TEST="off")
    record_property("error", error)
    assert not error < 0.1
