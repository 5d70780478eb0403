"""Lets `polytape.load` and `polytape inspect` read ONNX files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polytape as pt
from polytape_onnx._analysis import analyze
from polytape_onnx._errors import error_context
from polytape_onnx._files import TensorReader, read_model
from polytape_onnx._model import load
from polytape_onnx._ports import Port, example


def import_tape(path: Path, inputs: Mapping[str, Any]) -> pt.Tape:
    """Record a model for example inputs, each an array or a shape. No GPU is opened."""
    with pt.Engine("reference") as engine:
        model = load(path, device=engine)
        examples = dict(inputs)
        for name, shape in inputs.items():
            if isinstance(shape, tuple) and name in model.inputs:
                if name in model.fixed_inputs:
                    raise pt.ArgumentError(
                        f"the input {name!r} sets a shape, an axis or a condition: "
                        "give its value, not only its shape"
                    )
                examples[name] = example(model.inputs[name], shape)
        return model.tape(examples)


def summary(path: Path) -> tuple[str, dict[str, Any]]:
    """Describe a model whose input shapes are not known yet, as text and as JSON."""
    with error_context(path):
        proto = read_model(path)
        ops = dict(Counter(str(node.op_type) for node in proto.graph.node).most_common())
        nodes = f"nodes: {', '.join(f'{count} {name}' for name, count in ops.items())}"
        try:
            info = analyze(proto, TensorReader(path))
        except pt.UnsupportedError as error:
            return f"{nodes}\n{error}", {"nodes": ops, "refused": str(error)}
    lines = [
        *(
            f"input {name!r}: {port}" + (", fixed by its value" if name in info.fixed else "")
            for name, port in info.required.items()
        ),
        *(f"output {name!r}: {port}" for name, port in info.outputs.items()),
        nodes,
        "To see its tape, pass --input NAME=FILE.npy or --shape NAME=1,2,3 for each dynamic input.",
    ]

    def to_json(ports: Iterable[Port]) -> list[dict[str, Any]]:
        return [
            {"name": p.name, "shape": p.shape, "dtype": p.dtype and p.dtype.name} for p in ports
        ]

    inputs, outputs = to_json(info.required.values()), to_json(info.outputs.values())
    return "\n".join(lines), {"arguments": inputs, "outputs": outputs, "nodes": ops}
