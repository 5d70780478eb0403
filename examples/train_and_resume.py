"""Train on one device, save the step as a tape, and resume it on another device.

Usage: python examples/train_and_resume.py [FIRST_DEVICE [SECOND_DEVICE]]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("first", nargs="?", help="the device that trains")
parser.add_argument("second", nargs="?", help="the device that resumes")
options = parser.parse_args()

points = np.random.default_rng(0).standard_normal((256, 2), np.float32)
labels = (points[:, 0] * points[:, 1] > 0).astype(np.int32)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "step.tape"

    with pt.Engine(options.first) as engine:
        pt.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
        optimizer = optim.AdamW(model.parameters(), lr=0.01)

        @pt.jit
        def step(x: pt.Tensor, y: pt.Tensor) -> pt.Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        for _ in range(50):
            loss = step(points, labels)
        print(f"after 50 steps on {engine.device.id}: {loss:.4f}")
        step.tape(points, labels).save(path)

    with pt.Engine(options.second) as engine:
        program = engine.compile(pt.load(path))
        for _ in range(50):
            loss = program(points, labels)
        print(f"after 50 more on {engine.device.id}: {loss:.4f}")
