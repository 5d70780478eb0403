"""Which Python code the tracer follows, and which native code it takes to be pure."""

from __future__ import annotations

import enum
import functools
import sys
import sysconfig
from types import FrameType
from typing import Any


class Kind(enum.Enum):
    USER = "It is always traced."
    LAYERS = "It is always traced, and its functions and classes are taken to stay as they are."
    LIBRARY = "As LAYERS, but it is only traced for a caller that is, or as a module's method."
    CORE = "It is never traced: it uses its arguments in full, and declares any other read."
    OPAQUE = "Neither it nor what it calls is traced: it writes output, or drives a device."


_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_LAYERS = ("polytape.nn.", "polytape.optim.")
_DECLARING = (
    *("polytape.nn._module", "polytape.nn._containers", "polytape.nn._layer"),
    "polytape.optim._dial",
)
_DRIVING = ("polytape._engine.", "polytape._raw.", "polytape._compiler", "polytape._stored.")
_OUTPUT = (
    *("logging", "warnings", "_py_warnings", "traceback", "linecache", "pprint", "pdb", "bdb"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "encodings", "codecs"),
    *("inspect", "typing", "abc", "re"),
)
# The native parts of these keep no state that their results show, outside their arguments.
_PURE = (
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "types"),
    *("struct", "array", "bisect", "heapq", "decimal", "json", "re", "sre", "string", "typing"),
    *("unicodedata", "hashlib", "blake2", "sha2", "zlib", "binascii", "statistics", "abc", "sys"),
    *("contextvars", "weakref", "thread", "warnings", "numpy", "ml_dtypes"),
)
LOG_LEVELS = ("isEnabledFor", "getEffectiveLevel")  # The parts of logging that give a result.
_IMPURE_NAMES = frozenset({"input", "fromfile", "get_ident", "get_native_id"})
_PURE_NAMES = frozenset({"fspath", "write", "flush"})


def kind_of(namespace: dict[str, Any]) -> Kind:
    """That of the code which has these globals."""
    return _kind_of(str(namespace.get("__name__")), namespace.get("__file__"))


@functools.cache
def _kind_of(module: str, file: str | None) -> Kind:
    package = module.partition(".")[0]
    if module.startswith(_DRIVING):
        return Kind.OPAQUE
    if package == "polytape":
        traced = module.startswith(_LAYERS) and module not in _DECLARING
        return Kind.LAYERS if traced else Kind.CORE
    if package in sys.stdlib_module_names and _is_standard(file):
        return Kind.OPAQUE if package in _OUTPUT else Kind.LIBRARY
    if package == "numpy" or (file is None and module.startswith("namedtuple_")):
        return Kind.LIBRARY
    return Kind.LIBRARY if is_own(module) else Kind.USER


def is_users_class(kind: type) -> bool:
    """Whether it can be changed, and is from a module whose code counts as the user's."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    home = getattr(sys.modules.get(str(kind.__module__)), "__dict__", {})
    # Classes that are made by a call, such as `make_dataclass`, may name its module as theirs.
    return kind_of(home) is Kind.USER or home.get(kind.__qualname__.partition(".")[0]) is None


def is_own(module: str) -> bool:
    """Whether it is a part of Polytape."""
    package = module.partition(".")[0]
    return package == "polytape" or (package.startswith("polytape_") and package in _own_packages())


def is_dependency(frame: FrameType) -> bool:
    """Whether it is a call from one of Polytape's plugins into an installed package."""
    caller = "" if frame.f_back is None else str(frame.f_back.f_globals.get("__name__"))
    installed = any(x in frame.f_code.co_filename for x in ("site-packages", "dist-packages"))
    return installed and caller.startswith("polytape_") and is_own(caller)


@functools.cache
def _own_packages() -> frozenset[str]:
    """The backends and plugins that come with Polytape."""
    from importlib.metadata import entry_points  # Slow to import.

    own = [x for x in entry_points(group="polytape") if x.dist and x.dist.name == "polytape"]
    return frozenset(entry.module.partition(".")[0] for entry in own)


def _is_standard(file: str | None) -> bool:
    """A user's module may have the name of a standard one."""
    return file is None or file.startswith((sysconfig.get_path("stdlib"), sys.base_prefix))


def is_pure(module: str, name: str) -> bool:
    """Whether a native function gives the same result for the same arguments. By default not."""
    if name in _PURE_NAMES:
        return True
    if module.startswith("numpy.random"):  # A seedless generator reads `os.urandom` by itself.
        return name in ("default_rng", "generate_state") or name[:1].isupper()
    return module.partition(".")[0].lstrip("_") in _PURE and name not in _IMPURE_NAMES
