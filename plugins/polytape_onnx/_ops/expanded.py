"""The ops that are expanded into the function bodies of their ONNX schemas."""

from polytape_onnx._registry import expands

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
