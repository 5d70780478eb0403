"""Matmul, einsum and quantized weights."""
