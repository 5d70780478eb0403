"""The public API as lines of text. `python -m tests.api.surface` writes them to `api.txt`."""

import ast
import enum
import functools
import importlib
import inspect
import textwrap
from pathlib import Path

import numpy as np
import typer.main

from polytape._base.registry import registry
from polytape._cli import application
from polytape._engine import hooks

PINNED = Path(__file__).with_name("api.txt")
_CORE = "console fft kernel nn nn.functional nn.init nn.utils op optim optim.lr_scheduler plugin"
_PLUGINS = "commands cuda distributed distributed.mpi media models models.digits onnx onnx.backend"
MODULES = ["polytape", *(f"polytape.{name}" for name in f"{_CORE} random raw".split())]
MODULES += [f"polytape_{name}" for name in f"{_PLUGINS} opencl pipeline webgpu".split()]
MODULES += ["polytape_webgpu.reflection"]

# Users get these from our functions, so their members are promised and their constructors are not.
RETURNED = """
polytape._jit.function.Jit polytape._engine.pool.MemoryUse polytape._tape.contents.State
polytape._tape.origin.Origin polytape._engine.profiling.ceilings.Ceilings
polytape._engine.profiling.kernels.Kernel polytape._engine.profiling.kernels.Store
polytape._engine.profiling.records.KernelTime polytape_pipeline._parameters.Parameters
polytape_pipeline._results.Results polytape_pipeline._assets.Hold polytape_pipeline._stats.Latency
"""
_UNMADE = {"Network", "Profile", "Program", "Result", "Stage", "Tape", "Tensor"}
_FOR_SUBCLASSES = {"Resource": ("_check", "_driver", "_made", "_release", "_use", "_window")}
_FOR_SUBCLASSES["Resource"] += ("_with_room",)
_SPECIAL = """
__array__ __array_namespace__ __call__ __contains__ __dlpack__ __dlpack_device__ __enter__
__getitem__ __iter__ __len__ __setitem__
"""


def _is_ours(x):
    return getattr(x, "__module__", "").startswith("polytape")


def exported():
    """Each public object under each of its names, and whether users call it."""
    for name in MODULES:
        module = importlib.import_module(name)
        for key in module.__all__:
            yield f"{name}.{key}", getattr(module, key), key not in _UNMADE
    for path in RETURNED.split():
        module, _, key = path.rpartition(".")
        yield f"<{key}>", getattr(importlib.import_module(module), key), False
    for key, hook in vars(hooks).items():
        if key.startswith("polytape_"):
            yield f"hook {key}", hook, True


def members(cls):
    """Those that it does not inherit from another public class."""
    found, shown = {}, _public_classes()
    wanted = {*_SPECIAL.split(), *_FOR_SUBCLASSES.get(cls.__name__, ())}
    inherited = {base for other in cls.__mro__[1:] if other in shown for base in other.__mro__}
    for base in reversed(cls.__mro__):
        if _is_ours(base) and base not in inherited:
            found |= dict.fromkeys(_attributes(base)) | dict(vars(base))
    return {key: found[key] for key in sorted(found) if key[0] != "_" or key in wanted}


@functools.cache
def _public_classes():
    return {x for _, x, _ in exported() if isinstance(x, type)}


def _attributes(cls):
    yield from inspect.get_annotations(cls)
    for function in filter(inspect.isfunction, vars(cls).values()):
        if not inspect.unwrap(function).__code__.co_filename.endswith(".py"):
            continue
        if _is_ours(inspect.unwrap(function)) and function.__code__.co_name != "<lambda>":
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name


def _shown(default):
    if isinstance(default, tuple) and type(default) is not tuple:
        return type(default).__name__
    if isinstance(default, bool | int | float | str | bytes | tuple | None | enum.Enum):
        return repr(default)
    if isinstance(default, np.dtype):
        return default.name
    return getattr(default, "__name__", "...")


class _Text(str):
    __repr__ = str.__str__


def _signature(function):
    if hasattr(function, "rule"):  # An op, which is called as its function.
        function = function._function or function.__dict__.get("__wrapped__", function.apply)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception's.
        return ""
    bare = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else _Text(_shown(p.default)),
        )
        for p in parameters
    ]
    return str(inspect.Signature(bare))


def _python():
    seen = {}
    for name, x, is_called in exported():
        if not isinstance(x, type):
            yield name + (_signature(x) if callable(x) and _is_ours(x) else "")
        elif seen.setdefault(x, name) != name:
            yield f"{name} = {seen[x]}"
        elif not _is_ours(x):
            yield name
        else:
            built_in = (b for b in x.__mro__ if b.__module__ == "builtins" and b is not object)
            bases = [b for b in x.__mro__[1:] if b in _public_classes()] + list(built_in)[:1]
            made = _signature(x) if is_called and not getattr(x, "_is_protocol", False) else ""
            yield f"{name}{made}" + "".join(f" < {base.__name__}" for base in bases)
            for key, member in members(x).items():
                member = getattr(member, "__func__", member)
                yield f"{name}.{key}{_signature(member) if inspect.isfunction(member) else ''}"


def _commands(command, name):
    for parameter in command.params:
        yield f"$ {name} {'/'.join(parameter.opts + parameter.secondary_opts)}"
    for key, inner in getattr(command, "commands", {}).items():
        yield f"$ {name} {key}"
        yield from _commands(inner, f"{name} {key}")


def lines():
    ops = sorted(f"op {op.name}" for op in registry.all() if registry.plugin_of(op.name))
    return [*_python(), *_commands(typer.main.get_command(application()), "polytape"), *ops]


def undocumented():
    """The public functions, classes and methods that have no docstring."""

    def lacks(x):
        written = x.__doc__ if isinstance(x, type) else inspect.getdoc(x)
        return not written or written.startswith(f"{getattr(x, '__name__', '?')}(")

    kinds = property | classmethod | staticmethod | functools.cached_property
    for name, x, _ in exported():
        if callable(x) and _is_ours(x) and lacks(x):
            yield name
        for key, member in members(x).items() if isinstance(x, type) else ():
            is_code = inspect.isfunction(member) or isinstance(member, kinds)
            if is_code and not key.startswith("__") and lacks(getattr(x, key)):
                yield f"{name}.{key}"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
