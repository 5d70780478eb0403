"""The API with which a backend supports shaders in its own language.

The guide `docs/writing-a-backend.md` shows how to use it.
"""

from polytape._raw.contract import Code, Compiled, Parameter, Span
from polytape._raw.resource import Resource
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
