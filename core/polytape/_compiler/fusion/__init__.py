"""Operator fusion: partitions a graph's commands into fusion groups, which become kernels."""
