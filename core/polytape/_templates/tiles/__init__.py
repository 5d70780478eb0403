"""Tile-level operations, on which the pipelined GEMM and flash attention are written."""
