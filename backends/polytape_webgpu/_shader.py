"""The public classes for kernels that users write in WGSL."""

from polytape import Buffer, raw
from polytape_webgpu._textures import Sampler, Texture

__all__ = ["Buffer", "Sampler", "Shader", "Texture"]


class Shader(raw.Shader):
    """A compute kernel in WGSL, for a `webgpu` engine. See `polytape.raw.Shader` for its use."""

    backend = "webgpu"
