"""What users of OpenCL C import."""

from polytape import Buffer, raw

__all__ = ["Buffer", "Shader"]


class Shader(raw.Shader):
    """A kernel in OpenCL C, for an engine of `opencl`. `docs/shaders.md` is the guide."""

    backend = "opencl"
