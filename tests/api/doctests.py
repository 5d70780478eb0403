"""Runs the examples in a public module's docstrings: `python -m tests.api.doctests MODULE`.

Each docstring runs on the reference backend, in an empty working directory, with `np`, `pt` and
`nn` already imported.
"""

import contextlib
import doctest
import functools
import importlib
import inspect
import sys
import tempfile

import numpy as np

import polytape as pt
from polytape import nn
from tools.reference import MODULES

_OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
_MEMBER_KINDS = property | classmethod | staticmethod | functools.cached_property


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("polytape")


def _public_parent(name):
    return max((m for m in MODULES if f"{name}.".startswith(f"{m}.")), key=len, default=None)


def _objects(module):
    """Yield the module, its exports, and whatever its private submodules define.

    The last group covers the classes that users only receive, such as the result of `pt.jit`.
    """
    yield module.__name__, module
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and _is_ours(value):
            yield f"{module.__name__}.{name}", value
    for inner_name, inner in list(sys.modules.items()):
        if _public_parent(inner_name) == module.__name__:
            for name, value in list(vars(inner).items()):
                is_code = inspect.isclass(value) or inspect.isfunction(value)
                if is_code and value.__module__ == inner_name:
                    yield f"{inner_name}.{name}", value


def _docstrings(module):
    for name, value in _objects(module):
        yield name, value.__doc__
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(member) or isinstance(member, _MEMBER_KINDS):
                yield f"{name}.{key}", member.__doc__


def run(module_name):
    """Run each distinct docstring's examples, print the failures and return their number."""
    names = {}
    for name, text in _docstrings(importlib.import_module(module_name)):
        if text and ">>>" in text:
            names.setdefault(text, name)
    runner = doctest.DocTestRunner(optionflags=_OPTIONS, verbose=False)
    for text, name in names.items():
        namespace = {"__name__": "__main__", "np": np, "pt": pt, "nn": nn}
        test = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
        pt.use("reference")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runner.run(test)
    print(f"{runner.failures} of {runner.tries} examples in {len(names)} docstrings failed")  # noqa: T201
    return runner.failures


if __name__ == "__main__":
    sys.exit(1 if run(sys.argv[1]) else 0)
