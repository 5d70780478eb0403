"""Image classification with a ResNet."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import polytape as pt
from polytape.nn import functional as F
from polytape_models._folder import ModelError
from polytape_models._language import check_count
from polytape_models._resnet import ResNet


class Prediction(NamedTuple):
    """One class that a `Classifier` predicts.

    Attributes:
        number: The index of the class.
        label: Its name, or its index as a string if the model has no names.
        probability: Its softmax score, or its sigmoid score if the model is multi-label or has only
            one class.
    """

    number: int
    label: str
    probability: float


class Classifier:
    """Preprocesses an image as the model's settings specify, and runs the compiled model on it.

    Args:
        model: A `ResNet` in evaluation mode.
        tune: The autotuning mode, as for `jit`.

    Example:
        >>> import polytape_models as models
        >>> config = models.ResNetConfig(
        ...     depths=(1,), widths=(8,), stem=8, num_classes=2, labels=("cat", "dog"),
        ...     preprocessing=models.Preprocessing(size=16),
        ... )
        >>> classify = models.Classifier(models.ResNet(config).eval())
        >>> sorted(x.label for x in classify(np.zeros((20, 30, 3), np.uint8)))
        ['cat', 'dog']
    """

    def __init__(self, model: ResNet, *, tune: Any = None) -> None:
        if not isinstance(model, ResNet):
            raise pt.DTypeError(f"Classifier needs a ResNet, not a {type(model).__name__}")
        self._model = model

        def probabilities(x: pt.Tensor) -> pt.Tensor:
            logits = model(x)[0].astype(pt.float32)
            is_independent = model.config.multi_label or logits.size == 1
            scores = F.sigmoid(logits) if is_independent else F.softmax(logits)
            return pt.where(pt.isfinite(logits.max()), scores, math.nan)

        self._run = pt.jit(probabilities, tune=tune)

    def __call__(self, image: Any, top: int = 5) -> list[Prediction]:
        """Return the `top` most likely classes, best first.

        Args:
            image: A file, a Pillow image, or a uint8 array of shape `(height, width, 3)`.
            top: The number of classes to return.
        """
        config, top = self._model.config, check_count(top, "top")
        if self._model.training:
            raise pt.ArgumentError("the model is in training mode: call its eval() first")
        with self._model.fc.weight.device.activate(), pt.no_grad():
            scores = self._run(config.preprocessing(image)[None]).tolist()
        if not all(map(math.isfinite, scores)):
            raise ModelError("the model's logits are not finite: it is damaged, or it overflows")
        best = sorted(range(len(scores)), key=lambda number: -scores[number])[:top]
        # If the last layer was replaced, the configured labels do not apply.
        labels = config.labels if len(config.labels) == len(scores) else range(len(scores))
        return [Prediction(number, str(labels[number]), scores[number]) for number in best]
