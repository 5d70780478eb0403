"""Prints the dotted API names in Markdown files that do not exist: `python -m ... FILE...`."""

import functools
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

from tools.reference import MODULES

# The names under which the guides import modules.
_ALIASES = {
    "pt": "polytape",
    "nn": "polytape.nn",
    "F": "polytape.nn.functional",
    "init": "polytape.nn.init",
    "optim": "polytape.optim",
    "lr_scheduler": "polytape.optim.lr_scheduler",
    "op": "polytape.op",
    "k": "polytape.kernel",
    "plugin": "polytape.plugin",
    "raw": "polytape.raw",
    "mpi": "polytape_distributed.mpi",
}
# These end the names of files, and of the key `polytape.checkpoint` in a file's metadata.
_OTHER_SUFFIXES = (".md", ".py", ".json", ".toml", ".checkpoint")


@functools.cache
def _classes():
    """Map the name of each public class to the classes that have it."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if inspect.isclass(getattr(module, name)):
                found.setdefault(name, []).append(getattr(module, name))
    return found


def _has_member(cls, name):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("polytape")]
    return hasattr(cls, name) or any(
        name in inspect.get_annotations(base)
        or re.search(rf"\bself\.{name}\b", inspect.getsource(base))
        for base in ours
    )


def _exists(dotted):
    """Return False if the name starts in Polytape and leads nowhere."""
    first, *rest = dotted.split(".")
    if first in _classes():
        return any(_has_member(cls, rest[0]) for cls in _classes()[first])
    first = _ALIASES.get(first, first)
    if first not in MODULES and first != "polytape_conformance":
        return True
    *parents, name = first, *rest
    try:
        pkgutil.resolve_name(".".join([*parents, name]))
    except (ImportError, AttributeError):
        parent = ".".join(parents)
        owner = pkgutil.resolve_name(parent) if len(parents) == 1 or _exists(parent) else None
        return inspect.isclass(owner) and _has_member(owner, name)
    return True


def missing(markdown):
    """Return the missing names in inline code. Code blocks are checked by running them."""
    prose = re.sub(r"```.*?```", "", markdown, flags=re.DOTALL)
    code = " ".join(re.findall(r"`([^`]+)`", prose))
    names = set(re.findall(r"(?<![\w./-])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+", code))
    return sorted(x for x in names if not x.endswith(_OTHER_SUFFIXES) and not _exists(x))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        for name in missing(path.read_text("utf-8")):
            sys.stdout.write(f"{path.name}: {name}\n")
