"""What is wrong with a network."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import polytape as pt

MOST_ISSUES = 100  # Errors, and as many warnings.
_SHOWN = 20
# Saved networks can have these errors. They still load, to be read and patched, but do not run.
RUN_ERRORS = (
    "OP_RESULT_UNUSED",
    "OP_ARGUMENTS_INVALID",
    "STAGE_RESULT_UNUSED",
    "STAGE_INPUT_AMBIGUOUS",
    "LINK_MODE_UNKNOWN",
    "LINK_FRAMES_UNPAIRED",
)


class Full(Exception):
    """A report has all the errors that it takes, so checking ends."""


@dataclass(frozen=True)
class Issue:
    """`path` is such as `pipelines[0].stages[1].stage_id`, and empty for the whole document."""

    code: str
    path: str
    message: str
    severity: str = "error"

    def __str__(self) -> str:
        return f"{self.severity}: {self.code}{f' at {self.path}' * bool(self.path)}: {self.message}"


@dataclass
class Report:
    """The first 100 `errors` of a network, and its first 100 `warnings`."""

    errors: list[Issue] = field(default_factory=list)
    warnings: list[Issue] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether it has no errors, so that the network loads and runs."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """`ok`, `errors` and `warnings`, in JSON's types."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.errors, *self.warnings])) or "ok"

    def _error(self, code: str, path: str, message: str) -> None:
        self.errors.append(Issue(code, path, message))
        if len(self.errors) == MOST_ISSUES:
            raise Full

    def _warn(self, code: str, path: str, message: str) -> None:
        if len(self.warnings) < MOST_ISSUES:
            self.warnings.append(Issue(code, path, message, "warning"))


class NetworkError(pt.PolytapeError, ValueError):
    """A network or a patch is not valid. Its `report` says why."""

    def __init__(self, what: str, report: Report) -> None:
        super().__init__(what, report)
        self.report = report

    def __str__(self) -> str:
        issues = [*self.report.errors, *self.report.warnings]
        more = [f"and {len(issues) - _SHOWN} more"] * (len(issues) > _SHOWN)
        return "\n  ".join([f"{self.args[0]} is not valid:", *map(str, issues[:_SHOWN]), *more])
