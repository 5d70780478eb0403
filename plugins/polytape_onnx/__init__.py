"""Imports ONNX models of opsets 11 to 29 as tapes. Start with `load`.

## Supported ops

- **Arithmetic:** Abs, Add, Cast, CastLike, Ceil, Clip, Div, Floor, Max, Mean, Min, Mod, Mul, Neg,
  Pow, Reciprocal, Round, Sign, Sub, Sum
- **Elementary:** Acos, Acosh, Asin, Asinh, Atan, Atanh, Cos, Cosh, Erf, Exp, Expm1, Log, Log1p,
  Sin, Sinh, Sqrt, Tan, Tanh
- **Logic:** And, BitShift, BitwiseAnd, BitwiseNot, BitwiseOr, BitwiseXor, Equal, Greater,
  GreaterOrEqual, IsInf, IsNaN, Less, LessOrEqual, Not, Or, Where, Xor
- **Control flow:** If, Loop, Scan
- **Activations:** Celu, Dropout, Elu, GeGLU, Gelu, HardSigmoid, HardSwish, Hardmax, LeakyRelu,
  LogSoftmax, Mish, PRelu, Relu, Selu, Shrink, Sigmoid, Softmax, Softplus, Softsign, SwiGLU, Swish,
  ThresholdedRelu
- **Layers:** Attention, CausalConvWithState, Conv, ConvTranspose, Einsum, GRU, Gemm, GroupedMatMul,
  LSTM, MatMul, RNN, RotaryEmbedding
- **Norms and losses:** BatchNormalization, GroupNormalization, InstanceNormalization, LRN,
  LayerNormalization, LpNormalization, MeanVarianceNormalization, NegativeLogLikelihoodLoss,
  RMSNormalization, SoftmaxCrossEntropyLoss
- **Images:** AffineGrid, AveragePool, CenterCropPad, DepthToSpace, GlobalAveragePool, GlobalLpPool,
  GlobalMaxPool, LpPool, MaxPool, Resize, SpaceToDepth
- **Reductions:** ArgMax, ArgMin, CumProd, CumSum, ReduceL1, ReduceL2, ReduceLogSum,
  ReduceLogSumExp, ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum, ReduceSumSquare, TopK
- **Shapes:** Concat, Expand, Flatten, Identity, Pad, Reshape, Shape, Size, Slice, Split, Squeeze,
  Tile, Transpose, Trilu, Unsqueeze
- **Indexing:** Gather, GatherElements, GatherND, ReverseSequence, ScatterElements, ScatterND,
  TensorScatter
- **Creation:** BlackmanWindow, Constant, ConstantOfShape, EyeLike, HammingWindow, HannWindow,
  NonZero, OneHot, Range
- **Quantization:** ConvInteger, DequantizeLinear, DynamicQuantizeLinear, MatMulInteger,
  QuantizeLinear
- **Sequences:** ConcatFromSequence, SequenceAt, SequenceConstruct, SequenceEmpty, SequenceErase,
  SequenceInsert, SequenceLength, SplitToSequence

If, Loop, Scan and the recurrent layers become `cond`, `while_loop` and `scan`. Where a shape
changes between branches or iterations, or a sequence is passed on, the node is unrolled instead,
and the recording holds only for calls that take the same path.

Model-local functions are inlined. The Attention op runs as fused attention, unless it has a
`softcap`, its own `softmax_precision` or the scores as an output. Attention that an exporter has
written out as MatMul and Softmax stays that way.

## Unsupported features

`load` raises one `UnsupportedError` that lists all of these:

- Any other op, such as GridSample and NonMaxSuppression, and any other domain, such as
  `com.microsoft`.
- Most ops of an opset before 11.
- Strings, floats of fewer than 16 bits, integers of fewer than 8 bits, sparse tensors, and model
  inputs or outputs that are sequences or optional.
- A function that takes a graph as an attribute.
- A scatter that multiplies or averages.
- `clip`, `input_forget` and custom activations in recurrent layers, except an RNN's Tanh and Relu.

These depend on shapes, values or the device, and raise `UnsupportedError` at the first such call:

- A float option, such as the scales of a Resize, that depends on the values of an input with more
  than 256 elements.
- Dropout in training mode, windows over more than three axes, linear or cubic Resize of integers,
  and Gemm of integers with a fractional `alpha` or `beta`.
- On a strict engine, a dtype that the device lacks.
- Cases where ONNX and onnxruntime disagree: `auto_pad` with a stride so long that the padding would
  be negative, a dilated AveragePool with `count_include_pad` whose window extends beyond the
  padding, a backward Slice up to `INT_MAX`, and a Squeeze with an empty list of axes.

## Limits

The time and memory that `load` takes are linear in the size of the model's files and its number of
nodes, whatever sizes the model declares. Beyond these limits it raises `ModelError`:

- The model file must be under 2 GiB and nest at most 30 `If`s, because protobuf reads no more.
  External data has no size limit.
- Repeated function calls may copy at most 256 MiB of nodes and tensors.
- Overlapping tensors may read at most 16 times the size of an external file.

Beyond these it raises `UnsupportedError`:

- 1,000,000 nodes after inlining functions.
- 64 levels of branches and functions.
- 32 axes in a tensor.

Beyond these a call raises `UnsupportedError`:

- 65,536 iterations of an unrolled Loop, pieces of a SplitToSequence, or terms of an LRN or Resize.
- 2²⁴ sequence items, summed over all nodes that read a sequence. A chain of 5,700 SequenceInserts
  reaches that.
- 2²⁵ elements computed on the host for one shape, or for an index table of Resize, Pad or
  AveragePool.
"""

from functools import partial
from typing import TYPE_CHECKING

from polytape.plugin import import_extra, lazy_exports
from polytape_onnx._errors import ModelError

if TYPE_CHECKING:
    from polytape_onnx import backend as backend
    from polytape_onnx._model import Model, load
    from polytape_onnx._ports import Port
else:
    _import_onnx = partial(import_extra, "onnx", "onnx")
    __getattr__, __dir__ = lazy_exports(
        __name__,
        names={"_model": ["Model", "load"], "_ports": ["Port"]},
        submodules=["backend"],
        requires={"_model": _import_onnx, "_ports": _import_onnx, "backend": _import_onnx},
    )

__all__ = ["Model", "ModelError", "Port", "load"]
