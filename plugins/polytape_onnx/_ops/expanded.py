"""The ops that are recorded as ONNX defines them in other ops, all of which are in the table."""

from polytape_onnx._table import expands

expands("AffineGrid", known=(1,))
expands("BlackmanWindow", known=(0,))
expands("CausalConvWithState")
expands("CenterCropPad", known=(1,))
expands("GeGLU")
expands("GroupedMatMul")
expands("HammingWindow", known=(0,))
expands("HannWindow", known=(0,))
expands("NegativeLogLikelihoodLoss")
expands("Shrink")
expands("SoftmaxCrossEntropyLoss")
expands("SwiGLU")
