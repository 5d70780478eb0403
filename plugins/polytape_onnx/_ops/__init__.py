"""The converters, a file a family. Importing them fills the table."""

from polytape_onnx._ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    expanded,
    indexing,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
)
