"""The op converters, with one module for each family. Importing this package registers them."""

from polytape_onnx._ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    expanded,
    indexing,
    matmul,
    norms,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
)
