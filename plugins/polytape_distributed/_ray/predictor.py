"""Builds the class that Ray Data's `map_batches` instantiates on each worker."""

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
from polytape_distributed._ray.columns import check_rows_independent, convert_column, pad_rows
from polytape_distributed._ray.object_store import SharedValue, running_ray
from polytape_distributed._ray.signature import (
    Signature,
    check_output,
    onnx_signature,
    tape_signature,
)

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class _WorkerConfig:
    model: SharedValue
    signature: Signature
    device: str | None
    keep_inputs: bool
    options: dict[str, Any]


class Predictor:
    """A worker's engine and compiled model. It maps a dict of columns to another."""

    _worker_config: ClassVar[_WorkerConfig]

    def __init__(self) -> None:
        # Ray hides the other GPUs from CUDA, but not from Vulkan.
        ray = running_ray()
        ids = ray.get_gpu_ids() if ray else []
        if ids and str(ids[0]).isdecimal():
            prefer_device(int(ids[0]))
        self.engine = pt.Engine(self._worker_config.device, **self._worker_config.options)
        with self.engine.activate():
            model = self._worker_config.model.open()
        self._outputs, self._checked = model.outputs, False
        self._model = self.engine.compile(model) if isinstance(model, pt.Tape) else model

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        signature, rows = self._worker_config.signature, self._worker_config.signature.rows
        if not isinstance(batch, Mapping):
            raise pt.DTypeError(
                f'a batch must be a dict, not a {type(batch).__name__}: use batch_format="numpy"'
            )
        inputs = {expected.name: convert_column(batch, expected) for expected in signature.inputs}
        counts = {len(x) for x in inputs.values()}
        if len(counts) > 1:
            raise pt.ShapeError(f"the columns {list(inputs)} differ in length: {sorted(counts)}")
        kept = {
            n: x for n, x in batch.items() if self._worker_config.keep_inputs or n not in inputs
        }
        if clashes := [name for name in signature.outputs if name in kept]:
            raise pt.ArgumentError(
                f"the output {clashes[0]!r} would replace the column of that name: rename or drop "
                "it"
            )
        (count,) = counts
        runs = [self._run(inputs, slice(i, i + rows)) for i in range(0, count or 1, rows)]
        known = min(count, rows)
        if not self._checked and known > 1:
            # Run half of the rows again in reverse order, to see that rows do not interact.
            others = np.arange(known - 1, known // 2 - 1, -1)
            for name, rerun in self._run(inputs, others).items():
                check_rows_independent(name, runs[0][name][others], rerun[: len(others)])
            self._checked = True
        return kept | {name: _concat_rows([run[name] for run in runs], count) for name in runs[0]}

    def __reduce__(self) -> NoReturn:
        raise pt.ArgumentError("give map_batches the class that predictor returns, not an instance")

    def _run(self, columns: dict[str, np.ndarray], selection: Any) -> dict[str, np.ndarray]:
        model, signature = self._model, self._worker_config.signature
        inputs = {name: pad_rows(x[selection], signature.rows) for name, x in columns.items()}
        result = model(*inputs.values()) if isinstance(model, pt.Program) else model(inputs)
        tensors, _ = take_apart(result)
        outputs = dict(zip(self._outputs, tensors, strict=True))
        for name in signature.outputs:
            check_output(name, outputs[name].shape, signature.rows)
        return {name: outputs[name].numpy() for name in signature.outputs}


def _concat_rows(parts: list[np.ndarray], rows: int) -> np.ndarray:
    array = (parts[0] if len(parts) == 1 else np.concatenate(parts))[:rows]
    # Arrow has no bfloat16.
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def predictor(
    model: pt.Tape | polytape_onnx.Model | onnx.ModelProto | str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    device: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_inputs: bool = False,
    **options: Any,
) -> type[Predictor]:
    """Turn a tape or an ONNX model into a class for Ray Data's `map_batches`.

    The model travels through Ray's object store, and each worker opens an engine and compiles it
    once. The workers need Polytape, and any plugin whose ops the tape uses. The class also works
    without Ray, as in the example.

    **Inputs** are the columns named after the tape's arguments or the model's inputs. A tape's
    arguments are its function's parameters (see `tape.arguments`), so record `lambda image:
    model(image)`: a module's own parameter is called `arg0`. Columns are converted to the model's
    dtypes, but never from floats to integers, and not if a value is out of range. All rows of a
    column must have the same shape, so pad sequences.

    **Outputs** are named after the keys of the dict that the function returns. Otherwise they are
    `output`, or `output.0`, `output.1` and so on (see `tape.outputs`). Each needs one row for each
    input row. bfloat16 becomes float32.

    **Batches** of any size share one compilation. A larger batch is split. A smaller one is padded
    with copies of its last row, whose results are dropped. A row's result must therefore not depend
    on the other rows: each worker tests that with a second run on its first batch, and rejects an
    output that does. The other dimensions of a model may differ from batch to batch.

    Ray's message about "constructor arguments in the object store" appears for every `map_batches`
    of a class, and is harmless.

    Args:
        model: A `Tape`, a `polytape_onnx.Model`, a `ModelProto`, or the path of a tape or an ONNX
            file. It is read and checked at once, so the workers do not need the file.
        batch_size: The number of rows in one run. It is needed only if the model's first axis is
            dynamic. Give `map_batches` the same size, or a multiple of it.
        device: A device name. By default each worker uses its best device. With `num_gpus=1` in
            `map_batches`, a worker uses the GPU that Ray assigns to it.
        outputs: The names of the outputs that become columns. By default all do.
        keep_inputs: Whether the model's input columns stay in the result. Other columns always do.
        **options: Options for each worker's `Engine`, such as `tune="off"` or `strict=True`.

    Raises:
        ArgumentError: If the tape writes its state, as dropout and batch norm do in training mode.
        ShapeError: If an input is a scalar, or an output does not have one row for each input row.

    Example:
        >>> from polytape_distributed import predictor
        >>> tape = pt.jit(lambda x: {"y": x * 2}).tape(np.zeros(4, np.float32))
        >>> worker = predictor(tape)()
        >>> worker({"x": np.float32([1, 2, 3])})["y"].tolist()
        [2.0, 4.0, 6.0]
    """
    if not isinstance(device, str | None):
        raise pt.DTypeError(f"each worker opens its own device: give a name, not {device!r}")
    # This engine validates the options, and holds the weights of a model loaded from a file.
    with pt.Engine("reference", **options):
        loaded = _load_model(model)
        if isinstance(loaded, pt.Tape):
            signature = tape_signature(loaded, batch_size, outputs)
        else:
            signature = onnx_signature(loaded, batch_size, outputs)
        config = _WorkerConfig(SharedValue.of(loaded), signature, device, keep_inputs, options)
    return type("Predictor", (Predictor,), {"_worker_config": config, "__module__": __name__})


def _load_model(model: Any) -> pt.Tape | polytape_onnx.Model:
    if isinstance(model, pt.Tape):
        return model
    if isinstance(model, str | os.PathLike):
        return (
            polytape_onnx.load(model) if Path(model).suffix.lower() == ".onnx" else pt.load(model)
        )
    # Testing the module's name avoids importing onnx just to raise the error below.
    if type(model).__module__.startswith(("onnx", "polytape_onnx")):
        return model if isinstance(model, polytape_onnx.Model) else polytape_onnx.load(model)
    raise pt.DTypeError(
        "predictor takes a tape, an ONNX model or the path of either, not a "
        f"{type(model).__name__}. To record a function as a tape, call "
        "pt.jit(function).tape(example)"
    )
