"""Naming what a picture shows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import polytape as pt
from polytape.nn import functional as F
from polytape_models._folder import ModelError
from polytape_models._language import count_of
from polytape_models._resnet import ResNet


class Prediction(NamedTuple):
    """A class, by its number and its name."""

    number: int
    label: str
    probability: float


class Classifier:
    """Prepares a picture as the model's settings say, and replays the model on it."""

    def __init__(self, model: ResNet, *, tune: Any = None) -> None:
        if not isinstance(model, ResNet):
            raise pt.DTypeError(f"a {type(model).__name__} does not classify pictures")
        self._model = model

        def probabilities(x: pt.Tensor) -> pt.Tensor:
            logits = model(x)[0].astype(pt.float32)
            is_independent = model.config.multi_label or logits.size == 1
            shares = F.sigmoid(logits) if is_independent else F.softmax(logits)
            return pt.where(pt.isfinite(logits.max()), shares, math.nan)

        self._run = pt.jit(probabilities, tune=tune)

    def __call__(self, image: Any, top: int = 5) -> list[Prediction]:
        """The likeliest classes of a file, a Pillow image, or uint8 (height, width, 3)."""
        config, top = self._model.config, count_of(top, "top")
        if self._model.training:
            raise pt.ArgumentError("the model is in training mode: call its eval() first")
        with self._model.fc.weight.device.activate(), pt.no_grad():
            shares = self._run(config.preprocessing(image)[None]).tolist()
        if not all(map(math.isfinite, shares)):
            raise ModelError("the model's logits are not finite: it is damaged, or it overflows")
        best = sorted(range(len(shares)), key=lambda number: -shares[number])[:top]
        # A new last layer has other classes than the settings name.
        labels = config.labels if len(config.labels) == len(shares) else range(len(shares))
        return [Prediction(number, str(labels[number]), shares[number]) for number in best]
