"""What users of WGSL import."""

from polytape import Buffer, raw
from polytape_webgpu._textures import Sampler, Texture

__all__ = ["Buffer", "Sampler", "Shader", "Texture"]


class Shader(raw.Shader):
    """A kernel in WGSL, for an engine of `webgpu`. `docs/shaders.md` is the guide."""

    backend = "webgpu"
