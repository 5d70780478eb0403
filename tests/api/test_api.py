"""What is in `api.txt` is a promise. Lines may be added; one may change only to take more."""

import importlib.resources

from tests.api import surface
from tests.support import ROOT, python

PACKAGES = {name.partition(".")[0] for name in surface.MODULES}
PACKAGES |= {"polytape_conformance", "polytape_reference"}


def printed(function):
    """In another process, since tests register ops, and importing `mpi` joins a job."""
    code = f"from tests.api import surface\nfor line in surface.{function}(): print(line)"
    done = python("-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


def test_the_names_signatures_flags_and_ops_are_the_pinned_ones():
    found, pinned = printed("lines"), set(surface.PINNED.read_text("utf-8").splitlines())
    assert not pinned - found, "these were promised"
    assert not found - pinned, "to promise these too, run python -m tests.api.surface"


def test_each_public_function_class_and_method_has_a_docstring():
    assert not printed("undocumented")


def test_no_other_module_looks_public():
    def public(name, folder):
        yield name
        for path in folder.iterdir():
            inner = f"{name}.{path.name.removesuffix('.py')}"
            if path.name.endswith(".py") and not path.name.startswith("_"):
                yield inner
            elif (path / "__init__.py").is_file() and not path.name.startswith("_"):
                yield from public(inner, path)

    found = {x for name in PACKAGES for x in public(name, importlib.resources.files(name))}
    run_by_name = {"polytape_conformance.matrix", "polytape_conformance.pytest_plugin"}
    assert found == {*surface.MODULES, *PACKAGES, *run_by_name}


def test_each_package_is_marked_as_typed():
    for package in PACKAGES:
        assert (importlib.resources.files(package) / "py.typed").is_file(), package
