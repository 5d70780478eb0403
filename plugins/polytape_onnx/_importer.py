"""An ONNX file as `polytape.load` and `polytape inspect` see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polytape as pt
from polytape_onnx._errors import within
from polytape_onnx._files import TensorReader, read_model
from polytape_onnx._model import load
from polytape_onnx._outline import outline
from polytape_onnx._ports import Port, example


def import_tape(path: Path, inputs: Mapping[str, Any]) -> pt.Tape:
    """The tape for these examples, each an array or a shape. No GPU is opened for it."""
    with pt.Engine("reference") as engine:
        model = load(path, device=engine)
        examples = dict(inputs)
        for name, shape in inputs.items():
            if isinstance(shape, tuple) and name in model.inputs:
                if name in model.fixed_inputs:
                    raise pt.ArgumentError(
                        f"the input {name!r} sets a shape, an axis or a condition: "
                        "give its value, and not only its shape"
                    )
                examples[name] = example(model.inputs[name], shape)
        return model.tape(examples)


def summary(path: Path) -> tuple[str, dict[str, Any]]:
    """What can be said of a model before its shapes are known, as text and as JSON."""
    with within(path):
        proto = read_model(path)
        ops = dict(Counter(str(node.op_type) for node in proto.graph.node).most_common())
        nodes = f"nodes: {', '.join(f'{count} {name}' for name, count in ops.items())}"
        try:
            found = outline(proto, TensorReader(path))
        except pt.UnsupportedError as error:
            return f"{nodes}\n{error}", {"nodes": ops, "refused": str(error)}
    lines = [
        *(
            f"input {name!r}: {port}" + ", fixed by its value" * (name in found.fixed)
            for name, port in found.required.items()
        ),
        *(f"output {name!r}: {port}" for name, port in found.outputs.items()),
        nodes,
        "To see its tape, pass --input NAME=FILE.npy or --shape NAME=1,2,3 for each open input.",
    ]

    def described(ports: Iterable[Port]) -> list[dict[str, Any]]:
        return [
            {"name": p.name, "shape": p.shape, "dtype": p.dtype and p.dtype.name} for p in ports
        ]

    inputs, outputs = described(found.required.values()), described(found.outputs.values())
    return "\n".join(lines), {"arguments": inputs, "outputs": outputs, "nodes": ops}
