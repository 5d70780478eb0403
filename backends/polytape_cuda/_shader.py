"""The public classes for kernels that users write in CUDA C."""

from polytape import Buffer, raw

__all__ = ["Buffer", "Shader"]


class Shader(raw.Shader):
    """A compute kernel in CUDA C, for a `cuda` engine. See `polytape.raw.Shader` for its use."""

    backend = "cuda"
