"""Decides which Python code the tracer follows, and which native code it assumes to be pure."""

from __future__ import annotations

import enum
import functools
import sys
import sysconfig
from types import FrameType
from typing import Any

from polytape._plugins.loader import installed


class Kind(enum.Enum):
    """How the tracer treats a module's code."""

    # Always traced.
    USER = enum.auto()
    # Always traced, but its functions and classes are assumed not to change.
    LAYERS = enum.auto()
    # Like LAYERS, but traced only if its caller is, or if it is a method of a layer.
    LIBRARY = enum.auto()
    # Never traced. It uses its arguments in full, and reports any other read to the observer.
    CORE = enum.auto()
    # Neither it nor anything that it calls is traced. It writes output or drives a device.
    OPAQUE = enum.auto()


_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
LAYER_PREFIXES = ("polytape.nn.", "polytape.optim.")
# These lie among the layers, but report their reads to the observer like the rest of the core.
SELF_REPORTING_MODULES = (
    *("polytape.nn._module", "polytape.nn._containers", "polytape.nn._layer"),
    "polytape.optim._device_scalar",
)
DEVICE_PREFIXES = (
    *("polytape._engine.", "polytape._runtime.", "polytape._plugins.", "polytape._profiling."),
    *("polytape._raw.", "polytape._compiler", "polytape._stored."),
)
_OUTPUT_PACKAGES = (
    *("logging", "warnings", "_py_warnings", "traceback", "linecache", "pprint", "pdb", "bdb"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "encodings", "codecs"),
    *("inspect", "typing", "abc", "re"),
)
# The results of these packages' native functions depend only on their arguments.
_PURE_PACKAGES = (
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "types"),
    *("struct", "array", "bisect", "heapq", "decimal", "json", "re", "sre", "string", "typing"),
    *("unicodedata", "hashlib", "blake2", "sha2", "zlib", "binascii", "statistics", "abc", "sys"),
    *("contextvars", "weakref", "thread", "warnings", "numpy", "ml_dtypes"),
)
LOG_LEVEL_QUERIES = ("isEnabledFor", "getEffectiveLevel")  # Logging calls that return a value.
_IMPURE_NAMES = frozenset({"input", "fromfile", "get_ident", "get_native_id"})
_PURE_NAMES = frozenset({"fspath", "write", "flush"})


def kind_of(namespace: dict[str, Any]) -> Kind:
    """Return the kind of the code that has these globals."""
    return _kind_of(str(namespace.get("__name__")), namespace.get("__file__"))


@functools.cache
def _kind_of(module: str, file: str | None) -> Kind:
    package = module.partition(".")[0]
    if module.startswith(DEVICE_PREFIXES):
        return Kind.OPAQUE
    if package == "polytape":
        traced = module.startswith(LAYER_PREFIXES) and module not in SELF_REPORTING_MODULES
        return Kind.LAYERS if traced else Kind.CORE
    if package in sys.stdlib_module_names and _is_standard(file):
        return Kind.OPAQUE if package in _OUTPUT_PACKAGES else Kind.LIBRARY
    if package == "numpy" or (file is None and module.startswith("namedtuple_")):
        return Kind.LIBRARY
    return Kind.LIBRARY if is_polytape_module(module) else Kind.USER


def is_user_class(kind: type) -> bool:
    """Return whether the class is mutable and comes from the user's code."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    namespace = getattr(sys.modules.get(str(kind.__module__)), "__dict__", {})
    # A class that is made by a call such as `make_dataclass` may claim that function's module.
    return (
        kind_of(namespace) is Kind.USER
        or namespace.get(kind.__qualname__.partition(".")[0]) is None
    )


def is_polytape_module(module: str) -> bool:
    """Return whether the module belongs to the core or to a bundled backend or plugin."""
    package = module.partition(".")[0]
    return package == "polytape" or (
        package.startswith("polytape_") and package in installed().bundled
    )


def is_dependency(frame: FrameType) -> bool:
    """Return whether the frame is a call from a bundled plugin into an installed package."""
    caller = "" if frame.f_back is None else str(frame.f_back.f_globals.get("__name__"))
    installed = any(x in frame.f_code.co_filename for x in ("site-packages", "dist-packages"))
    return installed and caller.startswith("polytape_") and is_polytape_module(caller)


def _is_standard(file: str | None) -> bool:
    """Check the file's location, since a user's module may have the name of a standard one."""
    return file is None or file.startswith((sysconfig.get_path("stdlib"), sys.base_prefix))


def is_pure(module: str, name: str) -> bool:
    """Return whether a native function is known to depend only on its arguments."""
    if name in _PURE_NAMES:
        return True
    if module.startswith("numpy.random"):  # A seedless generator reads `os.urandom` by itself.
        return name in ("default_rng", "generate_state") or name[:1].isupper()
    return module.partition(".")[0].lstrip("_") in _PURE_PACKAGES and name not in _IMPURE_NAMES
