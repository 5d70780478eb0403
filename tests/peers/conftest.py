import contextlib

# PyTorch imports Triton late, which crashes a process that has opened llvmpipe by then.
with contextlib.suppress(ImportError):
    import triton  # noqa: F401
