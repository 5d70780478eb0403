"""The lines of `api.txt` are promises. One may change only so that it accepts more calls."""

import importlib.resources

from tests.api.surface import PINNED
from tests.support import ROOT, python
from tools.reference import MODULES

PACKAGES = {name.partition(".")[0] for name in MODULES}
PACKAGES |= {"polytape_conformance", "polytape_reference"}


def test_the_names_signatures_flags_and_ops_match_the_pinned_ones():
    # In another process, because tests register ops and importing `mpi` joins a job.
    code = "from tests.api.surface import lines; print(*lines(), sep='\\n')"
    done = python("-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    found, pinned = set(done.stdout.splitlines()), set(PINNED.read_text("utf-8").splitlines())
    assert not pinned - found, "these were promised, and have changed or gone"
    assert not found - pinned, "to promise these too, run python -m tests.api.surface"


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
    assert found == {*MODULES, *PACKAGES, *run_by_name}


def test_each_package_is_marked_as_typed():
    for package in PACKAGES:
        assert (importlib.resources.files(package) / "py.typed").is_file(), package
