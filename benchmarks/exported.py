"""The inputs of the ONNX workloads: a seeded PyTorch network, its export and a batch.

The network is exported in float16 with fixed shapes, by PyTorch's default exporter at its default
opset. PyTorch runs the network itself, and the other contenders run the export.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks.inputs import Inputs, image_batch
from benchmarks.seeded import normal, padding_mask, weights

Batch = Callable[[Generator, int], list[np.ndarray]]

# Multiplies the convolutions' weights. Without it, MobileNetV2's signal fades in its ReLUs until
# the logits hardly depend on the image, and the check would miss a wrong early layer.
_GAINS = {"mobilenet": 1.25}


class Export(NamedTuple):
    """The `config` of an ONNX workload. `network` is a key of `networks.NETWORKS`."""

    network: str
    shrink: int
    onnx: bytes


def export(
    network: str, batch: Batch, rng: Generator, shrink: int, axes: dict[int, str] | None = None
) -> Inputs:
    """`axes` names the dimensions of every input. By default there are none."""
    import torch

    from benchmarks.networks import NETWORKS

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        module = NETWORKS[network](shrink)  # A GPU initializes the weights sooner.
    module = module.half().eval().cpu()
    state = weights(rng, {key: x.shape for key, x in module.state_dict().items()}, np.float16)
    state |= {key: x * _GAINS.get(network, 1) for key, x in state.items() if x.ndim == 4}
    module.load_state_dict({key: torch.from_numpy(x) for key, x in state.items()}, strict=False)
    arrays = batch(rng, shrink)
    shapes = {"inputs": (axes,) * len(arrays)} if axes else None
    program = torch.onnx.export(
        module, tuple(map(torch.from_numpy, arrays)), dynamic_shapes=shapes, verbose=False
    )
    return Inputs(arrays, state, Export(network, shrink, program.model_proto.SerializeToString()))


def sentences(batch: int, length: int, rng: Generator, shrink: int) -> list[np.ndarray]:
    """Return BERT's tokens and their padding mask."""
    shape = max(batch // shrink, 2), max(length // shrink, 8)
    return [rng.integers(30522 // shrink, size=shape), padding_mask(rng, *shape).astype(np.int64)]


def images(rng: Generator, shrink: int) -> list[np.ndarray]:
    return [image_batch((64, 224, 224), rng, shrink).astype(np.float16)]


def spectrogram(rng: Generator, shrink: int) -> list[np.ndarray]:
    return [normal(rng, 1, 80, 1500 // shrink * 2).astype(np.float16)]


def latents(rng: Generator, shrink: int) -> list[np.ndarray]:
    """Return noisy latents, their timesteps and the text's embeddings."""
    batch, side = max(4 // shrink, 2), max(16 // shrink, 2) * 4
    shapes = (batch, 4, side, side), (batch, 77, 768 // shrink)
    noisy, text = (normal(rng, *shape).astype(np.float16) for shape in shapes)
    return [noisy, rng.integers(1000, size=batch), text]
