"""Validation issues, and the report and exception that carry them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import polytape as pt

MAX_ISSUES = 100  # The limit applies to errors and to warnings separately.
_MAX_SHOWN = 20
# A network with only these errors still loads, so that it can be inspected and patched, but it does
# not run.
RUN_ERRORS = (
    "OP_RESULT_UNUSED",
    "OP_ARGUMENTS_INVALID",
    "STAGE_RESULT_UNUSED",
    "STAGE_INPUT_AMBIGUOUS",
    "LINK_MODE_UNKNOWN",
    "LINK_FRAMES_UNPAIRED",
)


class ReportFull(Exception):
    """Stops validation when the report has reached its error limit."""


@dataclass(frozen=True)
class Issue:
    """One error or warning found by `validate`.

    Attributes:
        code: A stable identifier, such as `"DUP_STAGE_ID"`. `validate` lists them all.
        path: The location, such as `pipelines[0].stages[1].stage_id`. It is empty for the whole
            document.
        message: A description for people.
        severity: `"error"` or `"warning"`.
    """

    code: str
    path: str
    message: str
    severity: str = "error"

    def __str__(self) -> str:
        where = f" at {self.path}" if self.path else ""
        return f"{self.severity}: {self.code}{where}: {self.message}"


@dataclass
class Report:
    """The result of `validate`.

    Attributes:
        errors: The first 100 errors.
        warnings: The first 100 warnings.
    """

    errors: list[Issue] = field(default_factory=list)
    warnings: list[Issue] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no errors, so that the network loads and runs."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """Return `ok`, `errors` and `warnings` as a JSON-serializable dict."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.errors, *self.warnings])) or "ok"

    def _error(self, code: str, path: str, message: str) -> None:
        self.errors.append(Issue(code, path, message))
        if len(self.errors) == MAX_ISSUES:
            raise ReportFull

    def _warn(self, code: str, path: str, message: str) -> None:
        if len(self.warnings) < MAX_ISSUES:
            self.warnings.append(Issue(code, path, message, "warning"))


class NetworkError(pt.PolytapeError, ValueError):
    """A network or a patch is invalid.

    Attributes:
        report: The `Report` that lists the issues.
    """

    def __init__(self, what: str, report: Report) -> None:
        super().__init__(what, report)
        self.report = report

    def __str__(self) -> str:
        issues = [*self.report.errors, *self.report.warnings]
        more = [f"and {len(issues) - _MAX_SHOWN} more"] if len(issues) > _MAX_SHOWN else []
        return "\n  ".join([f"{self.args[0]} is not valid:", *map(str, issues[:_MAX_SHOWN]), *more])
