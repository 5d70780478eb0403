"""ONNX's backend API, as a class and as this module's own functions.

A `device` is an engine, one of Polytape's device names, or ONNX's `"CPU"` (the reference) or
`"CUDA"`. Left out, it is the current engine.
"""

# ruff: noqa: E402  A missing extra is answered before anything imports onnx.

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import import_extra

import_extra("onnx", "onnx")

import onnx
from onnx.backend import base

from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._model import Model, load
from polytape_onnx._outline import outline
from polytape_onnx._table import NEWEST_OPSET

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order or one array. The arrays index by name too."""
        outputs = self.model(_by_name(list(self.model.inputs), inputs))
        return base.namedtupledict("Outputs", list(outputs))(*(x.numpy() for x in outputs.values()))


class Backend(base.Backend):
    """Runs models on Polytape."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: Any = None, **kwargs: Any) -> bool:
        """Whether the device is there and the model would load."""
        try:
            outline(model, TensorReader())
        except (pt.UnsupportedError, ModelError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: Any = None, **kwargs: Any) -> BackendRep:
        """Load a model. ONNX's test runner passes options of its own, which are not for this."""
        return BackendRep(load(model, device=_device(device)))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepare a model and run it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: Any = None,
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        given = _by_name([name for name in node.input if name], inputs)
        arrays, make = {name: np.asarray(x) for name, x in given.items()}, onnx.helper
        ports = [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [make.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        graph = make.make_graph([node], node.op_type, ports, results)
        model = make.make_model(graph, opset_imports=[make.make_opsetid("", opset)])
        return cls.run_model(model, arrays, device)

    @classmethod
    def supports_device(cls, device: Any) -> bool:
        """Whether the device can be opened."""
        try:
            if isinstance(device, str):
                pt.Engine(_device(device)).close()
        except pt.DeviceError:
            return False
        return True


def _device(device: Any) -> Any:
    is_onnx_name = isinstance(device, str) and device.partition(":")[0] in ("CPU", "CUDA")
    return device.lower() if is_onnx_name else device


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise pt.ArgumentError(f"the inputs are ({', '.join(names)}), and {len(listed)} are given")
    return dict(zip(names, listed, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
