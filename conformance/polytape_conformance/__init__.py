"""The conformance suite, which tests every backend and every op against the NumPy reference.

Use it through `polytape conform`, `polytape doctor` or the pytest fixture `conformance`. It has no
names to import. `docs/conformance.md` is the guide.
"""

from __future__ import annotations

from collections.abc import Callable

from polytape.plugin import hookimpl

__all__: list[str] = []
POLYTAPE_API = 1


@hookimpl
def polytape_commands() -> list[Callable[..., None]]:
    from polytape_conformance._command import conform  # Typer and Rich are slow to import.
    from polytape_conformance._doctor import doctor

    return [conform, doctor]
