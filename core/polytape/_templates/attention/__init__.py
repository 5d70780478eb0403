"""Attention templates: FlashAttention, decode attention and library kernels."""
