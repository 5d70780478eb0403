"""What a backend needs to run kernels in its own language. See `docs/writing-a-backend.md`."""

from polytape._engine.resources import Resource
from polytape._raw.contract import Code, Compiled, Parameter, Span
from polytape._raw.shader import Shader
from polytape._raw.values import c_parameter, check_threads, local_parameter, numbers

__all__ = [
    "Code",
    "Compiled",
    "Parameter",
    "Resource",
    "Shader",
    "Span",
    "c_parameter",
    "check_threads",
    "local_parameter",
    "numbers",
]
