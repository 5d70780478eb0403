"""Train the demo's digit classifier with raw forward, backward and Adam command buffers.

Usage: python examples/command_buffers.py [DEVICE]
"""

import argparse

import numpy as np

import polytape as pt
from polytape_commands import CommandBuffer, Slot, run
from polytape_models.digits import BATCH, batches, load_digits

EPOCHS, PIXELS, HIDDEN, CLASSES, SMOOTHING = 20, 64, 128, 10, 0.1
WEIGHTS = {"w1": (PIXELS, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}

forward = CommandBuffer()
forward.matmul_bias_relu_forward("x", "w1", "b1", "hidden", "pre")
forward.matmul("hidden", "w2", "logits", False, False, alpha=1, beta=0, tensor_cores=False)
forward.broadcast_add("logits", "b2", "logits")

# The gradient of the mean cross-entropy with smoothed labels: (softmax - targets) / BATCH.
backward = CommandBuffer()
backward.softmax_forward("logits", "d_logits")
backward.embedding_forward("labels", "smoothed", "targets")
backward.subtract_into("targets", "d_logits")
backward.scale_matrix("d_logits", "d_logits", 1 / BATCH)
backward.matmul("hidden", "d_logits", "d_w2", True, False, 1, 0, False)
backward.sum_reduce_columns("d_logits", "d_b2")
backward.matmul("d_logits", "w2", "d_hidden", False, True, 1, 0, False)
backward.zero_grad("d_pre").relu_backward("pre", "d_hidden", "d_pre")
backward.matmul("x", "d_pre", "d_w1", True, False, 1, 0, False)
backward.sum_reduce_columns("d_pre", "d_b1")

adam = CommandBuffer()
for name in WEIGHTS:
    state = name, f"d_{name}", f"m_{name}", f"v_{name}"
    adam.adam_update(*state, Slot("lr", 0.0), 0.9, 0.999, 1e-8, Slot("step", 1), wd=0.01)


def allocate_activations(engine: pt.Engine, rows: int) -> None:
    """Allocate the activations. Command buffers hold no shapes, so they work for any batch size."""
    for name in ("hidden", "pre", "d_hidden", "d_pre"):
        engine.load(name, np.zeros((rows, HIDDEN), np.float32))
    for name in ("logits", "d_logits", "targets"):
        engine.load(name, np.zeros((rows, CLASSES), np.float32))


train, held_out = load_digits(seed=0)
rng = np.random.default_rng(0)
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("device", nargs="?")

with pt.Engine(parser.parse_args().device) as engine:
    for seed, (name, shape) in enumerate(WEIGHTS.items()):
        for prefix in ("", "d_", "m_", "v_"):
            engine.load(prefix + name, np.zeros(shape, np.float32))
        engine.init_random(name, (PIXELS if name.endswith("1") else HIDDEN) ** -0.5, seed)
    smoothed = np.eye(CLASSES) * (1 - SMOOTHING) + SMOOTHING / CLASSES
    engine.load("smoothed", smoothed.astype(np.float32))

    allocate_activations(engine, BATCH)
    step = 0
    for epoch in range(EPOCHS):
        for images, labels in batches(train, rng):
            engine.load("x", images)
            engine.load("labels", labels.astype(np.float32))
            step += 1
            adam.patch(lr=1e-2 * (1 - epoch / EPOCHS), step=step)
            run(engine, forward, backward, adam)

    allocate_activations(engine, len(held_out.labels))
    engine.load("x", held_out.images)
    run(engine, forward)
    accuracy = np.mean(engine.retrieve("logits").argmax(1) == held_out.labels)
    print(
        f"Accuracy on {len(held_out.labels)} held-out images, on {engine.device.id}: {accuracy:.4f}"
    )
