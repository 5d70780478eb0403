"""ONNX's backend API, as the class `Backend` and as module-level functions.

A `device` is an engine, a Polytape device name, or one of ONNX's names: `"CPU"` for the reference
backend, or `"CUDA"`. The default is the current engine.

Example:
    >>> import onnx
    >>> from polytape_onnx import backend
    >>> node = onnx.helper.make_node("Relu", ["x"], ["y"])
    >>> backend.run_node(node, [np.float32([-1, 2])], "CPU")[0].tolist()
    [0.0, 2.0]
"""

# ruff: noqa: E402  The check for the extra must come before any import of onnx.

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import import_extra

import_extra("onnx", "onnx")

import onnx
from onnx.backend import base

from polytape_onnx._analysis import analyze
from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._model import Model, load
from polytape_onnx._registry import NEWEST_OPSET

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
    """A prepared model. Its `model` attribute is the `polytape_onnx.Model`."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model.

        Args:
            inputs: A dict by name, a list in the model's order, or a single array.
            **kwargs: Ignored.

        Returns:
            A tuple of arrays, which can also be indexed by output name.
        """
        outputs = self.model(_by_name(list(self.model.inputs), inputs))
        return base.namedtupledict("Outputs", list(outputs))(*(x.numpy() for x in outputs.values()))


class Backend(base.Backend):
    """Runs models on Polytape."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: Any = None, **kwargs: Any) -> bool:
        """Return whether the device exists and the model is valid and supported."""
        try:
            analyze(model, TensorReader())
        except (pt.UnsupportedError, ModelError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: Any = None, **kwargs: Any) -> BackendRep:
        """Load a model. The keyword arguments that ONNX's test runner passes are ignored."""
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
        """Run one node, in the opset given as `opset_version` or else in the newest."""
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
        """Return whether the device can be opened."""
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
        raise pt.ArgumentError(f"the inputs are ({', '.join(names)}), but {len(listed)} were given")
    return dict(zip(names, listed, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
