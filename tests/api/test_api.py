"""What is in `api.txt` is a promise. Lines may be added; one may change only to take more."""

import functools
import importlib.resources
import inspect
import pkgutil

from tests.api import surface
from tests.support import ROOT, python

PACKAGES = {name.partition(".")[0] for name in surface.MODULES}
PACKAGES |= {"polytape_conformance", "polytape_reference"}


def test_the_names_signatures_flags_and_ops_are_the_pinned_ones():
    code = "from tests.api import surface; print(*surface.lines(), sep='\\n')"
    done = python("-c", code, cwd=ROOT)  # Other tests register ops and plugins.
    assert done.returncode == 0, done.stderr
    found, pinned = set(done.stdout.splitlines()), set(surface.PINNED.read_text().splitlines())
    assert not pinned - found, "these were promised"
    assert not found - pinned, "to promise these too, run python -m tests.api.surface"


def test_each_public_function_class_and_method_has_a_docstring():
    def lacks(x):
        written = x.__doc__ if isinstance(x, type) else inspect.getdoc(x)
        return not written or written.startswith(f"{getattr(x, '__name__', '?')}(")

    bare = []
    for name, x, _ in surface.exported():
        if callable(x) and surface._is_ours(x) and lacks(x):
            bare.append(name)
        for key, member in surface.members(x).items() if isinstance(x, type) else ():
            kinds = property | classmethod | staticmethod | functools.cached_property
            is_code = inspect.isfunction(member) or isinstance(member, kinds)
            if is_code and not key.startswith("__") and lacks(getattr(x, key)):
                bare.append(f"{name}.{key}")
    assert not bare


def test_no_other_module_looks_public():
    run_by_name = {"polytape_conformance.matrix", "polytape_conformance.pytest_plugin"}

    def public(name):
        yield name
        for found in pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", ())):
            if not found.name.startswith("_"):
                yield from public(f"{name}.{found.name}")

    found = {name for package in PACKAGES for name in public(package)}
    assert found == {*surface.MODULES, *PACKAGES, *run_by_name}


def test_each_package_is_marked_as_typed():
    for package in PACKAGES:
        assert (importlib.resources.files(package) / "py.typed").is_file(), package
