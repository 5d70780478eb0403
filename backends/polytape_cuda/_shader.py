"""What users of CUDA C import."""

from polytape import Buffer, raw

__all__ = ["Buffer", "Shader"]


class Shader(raw.Shader):
    """A kernel in CUDA C, for an engine of `cuda`. `docs/shaders.md` is the guide."""

    backend = "cuda"
