"""The public classes for kernels that users write in OpenCL C."""

from polytape import Buffer, raw

__all__ = ["Buffer", "Shader"]


class Shader(raw.Shader):
    """A compute kernel in OpenCL C, for an `opencl` engine. See `polytape.raw.Shader` for usage."""

    backend = "opencl"
