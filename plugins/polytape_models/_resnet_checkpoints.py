"""Reads a ResNet's settings and weight names, as timm and transformers store them."""

from __future__ import annotations

import re
from importlib import resources

from polytape_models import _images
from polytape_models._folder import ModelError, Settings
from polytape_models._resnet import ResNet, ResNetConfig
from polytape_models._weights import ModelPlan, WeightKey

# The `depths`, `bottleneck` and `groups` of each architecture.
TIMM: dict[str, tuple[tuple[int, ...], float | None, int]] = {
    "resnet18": ((2, 2, 2, 2), None, 1),
    "resnet34": ((3, 4, 6, 3), None, 1),
    "resnet26": ((2, 2, 2, 2), 1 / 4, 1),
    "resnet50": ((3, 4, 6, 3), 1 / 4, 1),
    "resnet101": ((3, 4, 23, 3), 1 / 4, 1),
    "resnet152": ((3, 8, 36, 3), 1 / 4, 1),
    "wide_resnet50_2": ((3, 4, 6, 3), 1 / 2, 1),
    "wide_resnet101_2": ((3, 4, 23, 3), 1 / 2, 1),
    "resnext50_32x4d": ((3, 4, 6, 3), 1 / 2, 32),
    "resnext101_32x8d": ((3, 4, 23, 3), 1, 32),
}
_BLOCK = re.compile(
    r"encoder\.stages\.(\d{1,9})\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.(\w+)\.(\w+)"
)
_ARGUMENTS = {"in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}
_STEM_AND_HEAD = {
    "embedder.embedder.convolution": "conv1",
    "embedder.embedder.normalization": "bn1",
    "classifier.1": "fc",
}


def from_timm(settings: Settings) -> ModelPlan:
    depths, bottleneck, groups = TIMM[settings.get("architecture", str)]
    arguments = settings.section("model_args")
    if others := arguments.values.keys() - _ARGUMENTS:
        raise ModelError(
            f"{arguments.where}: Polytape does not support {', '.join(sorted(others))}"
        )
    for section in (settings, arguments):
        section.choice("global_pool", ["avg"])
    arguments.choice("in_chans", [3])
    # Older files hold the preprocessing at the top level, and call the names `labels`.
    preprocessing = settings.section("pretrained_cfg") if "pretrained_cfg" in settings else settings
    names = "label_names" if "label_names" in settings else "labels"
    classes = settings.get("num_classes", int, 1000)
    if isinstance(settings.values.get(names), dict):
        labels = _labels_in_order(settings.section(names))
    else:
        labels = settings.get_list(names, str, default=())
    if not labels and classes == 1000:
        text = (resources.files(__package__) / "data" / "imagenet.txt").read_text(encoding="utf-8")
        labels = tuple(text.splitlines())
    config = ResNetConfig(
        depths=depths,
        widths=tuple(width * (4 if bottleneck else 1) for width in ResNetConfig.widths),
        bottleneck=bottleneck,
        groups=groups,
        num_classes=classes,
        labels=labels,
        preprocessing=_images.from_timm(preprocessing),
    )
    return _plan(config)


def from_transformers(settings: Settings, preprocessing: Settings) -> ModelPlan:
    settings.choice("hidden_act", ["relu"])
    settings.choice("num_channels", [3])
    settings.choice("downsample_in_first_stage", [False])
    settings.choice("downsample_in_bottleneck", [False])
    names = settings.section("id2label")
    layers = settings.choice("layer_type", ["bottleneck", "basic"])
    config = ResNetConfig(
        depths=settings.get_list("depths", int),
        widths=settings.get_list("hidden_sizes", int),
        stem=settings.get("embedding_size", int, 64),
        bottleneck=None if layers == "basic" else 1 / 4,
        num_classes=len(names.values) or settings.get("num_labels", int, 2),
        labels=_labels_in_order(names),
        multi_label=settings.get("problem_type", str, None) == "multi_label_classification",
        preprocessing=_images.from_transformers(preprocessing),
    )
    return _plan(config)


def _plan(config: ResNetConfig) -> ModelPlan:
    ratio, groups = config.bottleneck or 1, config.groups
    # A lower bound on the weights: one 3x3 convolution in each block, the stem and the head.
    weights = sum(
        depth * 9 * int(width * ratio) ** 2 // groups + width
        for depth, width in zip(config.depths, config.widths, strict=True)
    )
    weights += 147 * config.stem + config.num_classes * config.widths[-1]
    return ModelPlan(lambda: ResNet(config), map_key, sum(config.depths), weights)


def _labels_in_order(names: Settings) -> tuple[str, ...]:
    return tuple(names.get(str(number), str) for number in range(len(names.values)))


def map_key(name: str) -> WeightKey | None:
    if name.endswith("num_batches_tracked"):
        return None
    key = name.removeprefix("resnet.")
    if match := _BLOCK.fullmatch(key):
        stage, block, layer, part, tensor = match.groups()
        is_norm = part == "normalization"
        inner = f"downsample.{int(is_norm)}"
        if layer is not None:
            inner = f"{'bn' if is_norm else 'conv'}{int(layer) + 1}"
        return WeightKey(f"layer{int(stage) + 1}.{block}.{inner}.{tensor}")
    module, _, tensor = key.rpartition(".")
    return WeightKey(f"{_STEM_AND_HEAD[module]}.{tensor}" if module in _STEM_AND_HEAD else key)
