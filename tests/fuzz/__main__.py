"""Fuzz one target with atheris: `python -m tests.fuzz tape -max_total_time=600`.

A target is a module of this package that defines:

- `MODULES`: prefixes of the modules whose coverage guides the search.
- `seeds()`: some valid inputs.
- `check(data)`: raises only if it finds a bug in Polytape.
- Optionally `WORDS`, a dictionary of the format's tokens, and `FLAGS`.

The flags, and those of the command line, are passed to libFuzzer.
"""

import importlib
import sys
from pathlib import Path

import atheris

# Exceeding these limits counts as a bug. The memory limit includes the interpreter itself.
FLAGS = ["-timeout=10", "-rss_limit_mb=1500", "-malloc_limit_mb=256", "-max_len=8192"]


def instrument(prefixes):
    """Add coverage counters to the functions of the matching modules that are already imported."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(tuple(prefixes)):
            continue
        own = [item for item in vars(module).values() if getattr(item, "__module__", "") == name]
        members = [
            member for item in own if isinstance(item, type) for member in vars(item).values()
        ]
        for item in own + members:
            function = getattr(item, "__func__", None) or getattr(item, "fget", None) or item
            if getattr(getattr(function, "__code__", None), "co_filename", "") == module.__file__:
                atheris.instrument_func(function)


def main(name, *flags):
    target = importlib.import_module(f"tests.fuzz.{name}")
    folder = Path(".fuzz", name)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        target.check(seed)
        (corpus / f"seed{number}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in getattr(target, "WORDS", ()))
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words) or '"0"\n')
    instrument(target.MODULES)
    own = [f"-dict={folder / 'words'}", f"-artifact_prefix={folder}/", str(corpus)]
    atheris.Setup([sys.argv[0], *FLAGS, *getattr(target, "FLAGS", ()), *own, *flags], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
