"""Rules for the source tree that the import-linter contracts in `pyproject.toml` do not cover."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

from tests.support import ROOT

SOURCE_FOLDERS = ("core", "backends", "plugins", "conformance", "benchmarks", "examples")
# A tensor has its place in the autograd graph, and the graph holds tensors.
ALLOWED_CYCLE = {"polytape._tensor.autograd": "polytape._tensor.tensor"}
# Documented members of named tuples and of ctypes.
STANDARD_MEMBERS = {"_asdict", "_fields", "_handle", "_make", "_replace"}
VENDOR_WORDS = re.compile(
    r"(?<![a-z0-9])(nvidia|amd|intel|[abhv][12]00|hopper|ampere|blackwell|volta|turing|sm_?\d\d+"
    r"|ptx|mma\.sync|wg?mma|ldmatrix|cp\.async|griddepcontrol|cublas\w*|cudnn|nvrtc)(?![a-z0-9])",
    re.IGNORECASE,
)


def test_the_files_of_the_core_have_no_import_cycle():
    # The graph includes imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("polytape", cache_dir=None)
    imports = defaultdict(set)
    for module in graph.modules:
        importer = ALLOWED_CYCLE.get(module, module)
        imported = {
            ALLOWED_CYCLE.get(x, x) for x in graph.find_modules_directly_imported_by(module)
        }
        imports[importer] |= imported - {importer}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def package_of(path):
    """Return the package that a file belongs to, such as `polytape._engine` or `polytape_onnx`."""
    parts = path.with_suffix("").parts
    if parts[0] == "core":
        return ".".join(parts[1:3])
    if parts[0] in ("benchmarks", "examples"):
        return parts[0]
    return parts[2] if parts[1] == "examples" else parts[1]


def defined_members(tree):
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in cls.body:
            match statement:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    yield name
                case ast.Assign([ast.Name("__slots__")], slots):
                    yield from (x.value for x in ast.walk(slots) if isinstance(x, ast.Constant))
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    yield name
        for node in ast.walk(cls):
            match node:
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    yield name


def used_members(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name):
                yield name, node.lineno
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]):
                yield name, node.lineno


def foreign_private_uses(sources):
    """Find uses of `x._name` where only the classes of other packages define `_name`.

    Types are not inferred, so a use goes unnoticed if its own package defines the same name.
    """
    trees = {path: ast.parse(text) for path, text in sources.items()}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for name in defined_members(tree):
            if name.startswith("_") and not name.endswith("__") and name not in STANDARD_MEMBERS:
                owners[name].add(package_of(path))
    return [
        f"{path}:{line} uses {name} of {' or '.join(sorted(owners[name]))}"
        for path, tree in trees.items()
        for name, line in used_members(tree)
        if name in owners and package_of(path) not in owners[name]
    ]


def test_private_members_are_used_only_in_their_own_package():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    sources = {path.relative_to(ROOT): path.read_text("utf-8") for path in paths}
    found = foreign_private_uses(sources)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("use", ["x._size", "x._size = 2", "getattr(x, '_size')"])
def test_the_check_finds_a_private_member_of_another_package(use):
    core = Path("core/polytape")
    sources = {core / "_a/own.py": "class A:\n def f(self): self._size = 1", core / "_a/b.py": use}
    assert not foreign_private_uses(sources)
    assert len(foreign_private_uses(sources | {core / "_c/d.py": use})) == 1


def test_the_core_names_no_vendor_instruction_or_card():
    found = [
        f"{path.relative_to(ROOT)}:{number} names {match[0]}"
        for path in (ROOT / "core").rglob("*.py")
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        for match in VENDOR_WORDS.finditer(line)
    ]
    assert not found, "\n".join(found)
