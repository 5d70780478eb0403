"""Matrix multiplication templates: GEMM, GEMV and library calls."""
