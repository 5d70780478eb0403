"""Hoists the work that a kernel can do before the earlier launches have finished.

    before:  x = load(activations); w = load(weights); y = w * x
    after:   w = load(weights); wait(); x = load(activations); y = w * x

Programmatic dependent launch and the stages of a persistent kernel both use this.
"""

from __future__ import annotations

from polytape._kernel import ir

_PURE_INSTRUCTIONS = "force_evaluation", "fma_", "pack_"


def with_wait(section: ir.Section, kernel: ir.Kernel) -> list[ir.Statement]:
    """Return the body's statements with a `Wait` after the work that needs only read-only slots.

    Only the straight-line code at the start is examined, so a template marks what is worth
    prefetching by loading it first. A body that has placed its own `Wait` stays as it is.
    """
    body = section.body.statements
    if any(isinstance(statement, ir.Wait) for statement in body):
        return body
    early: list[ir.Statement] = []
    late: list[ir.Statement] = []
    dependent: set[ir.Term] = set()
    for statement in body:
        match statement:
            case ir.Let(target, op, arguments) if op != "shuffle_xor":
                targets: tuple[ir.Name, ...] = (target,)
                ready = dependent.isdisjoint(arguments)
            case ir.Instruction(targets, op, arguments) if op.startswith(_PURE_INSTRUCTIONS):
                ready = dependent.isdisjoint(arguments)
            case ir.Load(targets, int(memory), index) | ir.Instruction(
                targets, "load_words" | "stream_words", (index,), (int(memory),)
            ):
                ready = (
                    kernel.slots[section.bindings[memory].slot].read_only and index not in dependent
                )
            case ir.Assign(target):
                targets, ready = (target,), False
            case _:
                break
        (early if ready else late).append(statement)
        if not ready:
            dependent.update(targets)
    # A persistent kernel's registers are set by its largest stage, so it gains nothing by this.
    needed, sunk = (early, []) if kernel.stage_starts else _split_unneeded(early)
    return [*needed, ir.Wait(), *sunk, *late, *body[len(early) + len(late) :]]


def _split_unneeded(early: list[ir.Statement]) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """Take out the arithmetic that is neither on indices nor behind a load or an instruction.

    It would unpack loaded values, whose registers then keep other workgroups off the core.
    """
    needed: list[ir.Statement] = []
    sunk: list[ir.Statement] = []
    used: set[ir.Term] = set()
    for statement in reversed(early):
        match statement:
            case ir.Let(target) if target not in used and target.dtype.kind not in "ib":
                sunk.append(statement)
                continue
            case ir.Let(arguments=arguments) | ir.Instruction(arguments=arguments):
                used.update(arguments)
            case ir.Load(index=index):
                used.add(index)
        needed.append(statement)
    return needed[::-1], sunk[::-1]
