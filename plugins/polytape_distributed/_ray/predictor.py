"""The callable for `map_batches`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

import polytape as pt
import polytape_onnx
from polytape.plugin import prefer_device, take_apart
from polytape_distributed._ray.columns import check_independent, column, filled
from polytape_distributed._ray.parcel import Parcel, running_ray
from polytape_distributed._ray.signature import Signature, check_output, of_onnx, of_tape

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class _Recipe:
    model: Parcel
    signature: Signature
    device: str | None
    keep_inputs: bool
    options: dict[str, Any]


class Predictor:
    """One for each worker. It is called with a dict of columns, and gives another."""

    _recipe: ClassVar[_Recipe]

    def __init__(self) -> None:
        # Ray hides the other GPUs from CUDA, but not from Vulkan.
        if (ray := running_ray()) and (ids := ray.get_gpu_ids()) and str(ids[0]).isdecimal():
            prefer_device(int(ids[0]))
        self.engine = pt.Engine(self._recipe.device, **self._recipe.options)
        with self.engine.activate():
            model = self._recipe.model.open()
        self._outputs, self._checked = model.outputs, False
        self._model = self.engine.compile(model) if isinstance(model, pt.Tape) else model

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        signature, rows = self._recipe.signature, self._recipe.signature.rows
        if not isinstance(batch, Mapping):
            raise pt.DTypeError(
                f'a batch is a dict, not a {type(batch).__name__}: use batch_format="numpy"'
            )
        inputs = {wanted.name: column(batch, wanted) for wanted in signature.inputs}
        if len(counts := {len(x) for x in inputs.values()}) > 1:
            raise pt.ShapeError(f"the columns {list(inputs)} differ in length: {sorted(counts)}")
        kept = {n: x for n, x in batch.items() if self._recipe.keep_inputs or n not in inputs}
        if taken := [name for name in signature.outputs if name in kept]:
            raise pt.ArgumentError(
                f"the output {taken[0]!r} would replace the column of that name: rename or drop it"
            )
        (count,) = counts
        runs = [self._run(inputs, slice(i, i + rows)) for i in range(0, count or 1, rows)]
        if not self._checked and (known := min(count, rows)) > 1:
            others = np.arange(known - 1, known // 2 - 1, -1)
            for name, again in self._run(inputs, others).items():
                check_independent(name, runs[0][name][others], again[: len(others)])
            self._checked = True
        return kept | {name: _joined([run[name] for run in runs], count) for name in runs[0]}

    def __reduce__(self) -> NoReturn:
        raise pt.ArgumentError("give map_batches the class that predictor returns, not an instance")

    def _run(self, columns: dict[str, np.ndarray], chosen: Any) -> dict[str, np.ndarray]:
        model, signature = self._model, self._recipe.signature
        inputs = {name: filled(x[chosen], signature.rows) for name, x in columns.items()}
        result = model(*inputs.values()) if isinstance(model, pt.Program) else model(inputs)
        tensors, _ = take_apart(result)
        found = dict(zip(self._outputs, tensors, strict=True))
        for name in signature.outputs:
            check_output(name, found[name].shape, signature.rows)
        return {name: found[name].numpy() for name in signature.outputs}


def _joined(parts: list[np.ndarray], rows: int) -> np.ndarray:
    array = (parts[0] if len(parts) == 1 else np.concatenate(parts))[:rows]
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # Arrow has none.


def predictor(
    model: pt.Tape | polytape_onnx.Model | onnx.ModelProto | str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    device: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_inputs: bool = False,
    **options: Any,
) -> type[Predictor]:
    """A class for `map_batches`. Each worker opens `Engine(device, **options)` and compiles once.

    Inputs are the columns of their names, and the `outputs` become columns. Every run has
    `batch_size` rows, by default those of the model: other batches are split or filled up.
    """
    if not isinstance(device, str | None):
        raise pt.DTypeError(f"each worker opens its own device: give a name, not {device!r}")
    with pt.Engine("reference", **options):  # Checks the options, and holds a file's weights.
        loaded = _loaded(model)
        if isinstance(loaded, pt.Tape):
            signature = of_tape(loaded, batch_size, outputs)
        else:
            signature = of_onnx(loaded, batch_size, outputs)
        recipe = _Recipe(Parcel.of(loaded), signature, device, keep_inputs, options)
    return type("Predictor", (Predictor,), {"_recipe": recipe, "__module__": __name__})


def _loaded(model: Any) -> pt.Tape | polytape_onnx.Model:
    if isinstance(model, pt.Tape):
        return model
    if isinstance(model, str | os.PathLike):
        return (
            polytape_onnx.load(model) if Path(model).suffix.lower() == ".onnx" else pt.load(model)
        )
    # By the module's name, so that the error below needs no onnx.
    if type(model).__module__.startswith(("onnx", "polytape_onnx")):
        return model if isinstance(model, polytape_onnx.Model) else polytape_onnx.load(model)
    raise pt.DTypeError(
        f"predictor takes a tape, an ONNX model or the path of either, not a "
        f"{type(model).__name__}: pt.jit(function).tape(example) gives a function's"
    )
