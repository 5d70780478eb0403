"""Finds the work that a kernel can do before the launches ahead of it have finished."""

from __future__ import annotations

from polytape._kernel import ir


def with_wait(section: ir.Section, kernel: ir.Kernel) -> list[ir.Statement]:
    """The routine with a wait in it. What needs only settled slots goes before that.

    Only the straight code at its start is looked at, so a template says what is worth fetching
    early by loading it first.
    """
    body = section.routine.body
    early: list[ir.Statement] = []
    late: list[ir.Statement] = []
    waiting: set[ir.Term] = set()
    for statement in body:
        match statement:
            case ir.Let(target, op, arguments) if op != "shuffle_xor":
                targets: tuple[ir.Name, ...] = (target,)
                ready = waiting.isdisjoint(arguments)
            case ir.Instruction((), _, arguments):
                targets, ready = (), waiting.isdisjoint(arguments)
            case ir.Load(targets, int(memory), index):
                ready = kernel.slots[section.bindings[memory].slot].settled and index not in waiting
            case ir.Assign(target):
                targets, ready = (target,), False
            case _:
                break
        (early if ready else late).append(statement)
        if not ready:
            waiting.update(targets)
    return [*early, ir.Wait(), *late, *body[len(early) + len(late) :]]
