"""Benchmarks against PyTorch, JAX and tinygrad. `docs/performance.md` has the results."""
