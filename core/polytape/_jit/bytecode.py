"""Translates CPython's bytecode, which differs by version, into a few version-independent steps.

Only instructions that load, store or call need a specific step. Any other instruction is treated
as using its operands in full, so an unknown opcode costs precision but never correctness.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # The name of a method of `ShadowFrame`, and its argument.

_OLD_CALLS = sys.version_info < (3, 12)  # These versions have PRECALL and LOAD_METHOD.
_NULL_FIRST = sys.version_info < (3, 13)  # Whether NULL is pushed before the callable.
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NO_STEPS = (
    *_JUMPS,
    *("NOP", "NOT_TAKEN", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "FOR_ITER"),
    *("LOAD_CLOSURE", "LOAD_FAST_AND_CLEAR", "DELETE_FAST"),
    *("MAKE_CELL", "COPY_FREE_VARS", "RETURN_CONST"),
)
_WITHOUT_EVENT = ("RETURN_GENERATOR", "END_SEND")
_DISCARDS = ("POP_TOP", "POP_ITER", "END_FOR", "RETURN_VALUE", "STORE_FAST")
_APPENDS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "DICT_MERGE", "DICT_UPDATE")
_BY_ARGVAL = {
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "LOAD_NAME": "load_name",
    "LOAD_DEREF": "load_cell",
    "LOAD_CLASSDEREF": "load_cell",
    "STORE_GLOBAL": "store_global",
    "STORE_DEREF": "store_cell",
    "STORE_ATTR": "store_attribute",
    "DELETE_GLOBAL": "load_global",
    "DELETE_DEREF": "load_cell",
    "DELETE_ATTR": "load_attribute",
    "IMPORT_NAME": "import_module",
    "IMPORT_FROM": "import_from",
    "PUSH_NULL": "push_null",
    "COPY": "copy",
    "SWAP": "swap",
    "BUILD_TUPLE": "build_tuple",
    "BUILD_SLICE": "build_slice",
    "BINARY_SUBSCR": "load_item",
    "STORE_SUBSCR": "store_item",
    "CONTAINS_OP": "contains",
    "IS_OP": "identical",
    "CHECK_EXC_MATCH": "catch",
    "MATCH_CLASS": "match_class",
    "TO_BOOL": "test",
    "UNARY_NOT": "test",
}


START, END = -1, -2  # Pseudo-offsets before a frame's first instruction and after its last.


class Instruction(NamedTuple):
    """The instruction at `offset`, which starts with `depth` entries on the value stack.

    Unless it raises, one of its `successors` runs next. A `skippable` instruction has nothing to
    log, and Python may run it without a trace event.
    """

    offset: int
    depth: int
    steps: tuple[Step, ...]
    successors: tuple[int, ...] | None
    skippable: bool = False


@functools.lru_cache(maxsize=2048)
def decode(code: CodeType) -> dict[int, Instruction]:
    """Return the instructions by offset. An EXTENDED_ARG prefix maps to its instruction."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    depths = _stack_depths(listed, bytecode.exception_entries)  # type: ignore[attr-defined]
    # A generator's events may begin only after its RETURN_GENERATOR instruction.
    starts = [b.offset for a, b in itertools.pairwise(listed) if a.opname == "RETURN_GENERATOR"]
    found, after = {START: Instruction(START, 0, (), (0, *starts))}, END
    for x in reversed(listed):
        if x.opname != "EXTENDED_ARG":
            steps = tuple(_steps(x, code))
            skippable = x.opname in _WITHOUT_EVENT or all(name == "discard" for name, _ in steps)
            depth, successors = depths.get(x.offset, 0), _successors(x, after)
            instruction = Instruction(x.offset, depth, steps, successors, skippable)
        found[x.offset], after = instruction, x.offset
    return found


def can_follow(instructions: dict[int, Instruction], last: Instruction, offset: int) -> bool:
    """Return whether an event at this offset can directly follow the `last` instruction."""
    pending, seen = [last], set[int]()
    while pending:
        successors = pending.pop().successors
        if successors is None or offset in successors:
            return True
        reached = [instructions[x] for x in successors if x != END and x not in seen]
        if any(x.offset == offset for x in reached):
            return True
        seen.update(successors)
        pending += [x for x in reached if x.skippable]
    return False


def _successors(x: dis.Instruction, after: int) -> tuple[int, ...] | None:
    if x.opname in ("RERAISE", "RAISE_VARARGS", "CLEANUP_THROW", "END_ASYNC_FOR"):
        return None
    if x.opname in _EXITS:
        return (END,)
    if x.opname in ("YIELD_VALUE", "RETURN_GENERATOR"):
        return after, END
    jumps = (x.argval,) if x.opcode in dis.hasjrel else ()
    return jumps if x.opname in _JUMPS else (after, *jumps)


def _stack_effect(x: dis.Instruction, *, jump: bool = False) -> int:
    if _OLD_CALLS and x.opname in ("PRECALL", "CALL"):  # `dis` counts the pops at PRECALL.
        return -1 - x.argval if x.opname == "CALL" else 0
    return dis.stack_effect(x.opcode, x.arg, jump=jump)


def _stack_depths(listed: list[dis.Instruction], handlers: list[Any]) -> dict[int, int]:
    position = {x.offset: i for i, x in enumerate(listed)}
    depths: dict[int, int] = {}
    starts = [(h.target, h.depth + 1 + h.lasti) for h in handlers] + [(0, 0)]
    while starts:
        offset, depth = starts.pop()
        for i in range(position[offset], len(listed)):
            x = listed[i]
            if x.offset in depths:
                break
            depths[x.offset] = depth
            if x.opcode in dis.hasjrel and x.opname != "END_ASYNC_FOR":
                starts.append((x.argval, depth + _stack_effect(x, jump=True)))
            if x.opname in _EXITS or x.opname in _JUMPS:
                break
            depth = max(depth + _stack_effect(x), 0)  # A generator starts by popping what was sent.
    return depths


def _steps(x: dis.Instruction, code: CodeType) -> Iterator[Step]:
    name, effect = x.opname, _stack_effect(x)
    if name in _NO_STEPS:
        return
    if name in _BY_ARGVAL:
        yield _BY_ARGVAL[name], x.argval
    elif name in _DISCARDS or name.endswith(("_IF_NONE", "_IF_NOT_NONE")):
        yield "discard", -effect
    elif name == "LOAD_COMMON_CONSTANT":
        if x.argrepr == repr(x.argval):
            yield "constant", x.argval
    elif name.startswith(("LOAD_FAST", "STORE_FAST")):
        yield from _local_steps(x, code)
    elif name == "LOAD_GLOBAL":
        steps = [("load_global", x.argval), *_method_steps(effect == 2)]
        yield from reversed(steps) if _NULL_FIRST else steps
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield "load_attribute", x.argval
        yield from _method_steps(effect == 1)
    elif name == "LOAD_SUPER_ATTR":
        yield "load_super", None
        yield "load_attribute", x.argval
        yield from _method_steps(effect == -1)
    elif name in ("CALL", "CALL_KW"):
        yield "discard", int(name == "CALL_KW")
        yield "call", x.argval
    elif name == "CALL_FUNCTION_EX":
        yield "call_unpacked", -1 - effect
    elif name == "BINARY_OP":
        yield ("load_item", None) if x.argrepr == "[]" else ("binary", x.argrepr)
    elif name == "BINARY_SLICE":
        yield "build_slice", 2
        yield "load_item", None
    elif name.endswith(("_IF_TRUE", "_IF_FALSE")):
        yield "test", None
    elif name in _APPENDS:
        yield "use", 1
    elif name.startswith("BUILD_") or name == "MAKE_FUNCTION":
        yield "use", 1 - effect
    else:
        yield "use", max(1 - effect, 1)


def _method_steps(for_call: bool) -> Iterator[Step]:
    """Push the second entry of a method call. The shadow stack has the bound method and NULL."""
    if for_call:
        yield "push_null", None


def _local_steps(x: dis.Instruction, code: CodeType) -> Iterator[Step]:
    names = x.argval if isinstance(x.argval, tuple) else (x.argval,)
    verbs = [word for word in x.opname.split("_") if word in ("LOAD", "STORE")]
    if verbs == ["STORE", "LOAD"] and names[0] == names[1]:
        return
    for verb, name in zip(verbs, names, strict=True):
        if verb == "STORE":
            yield "discard", 1
        elif (
            name in code.co_cellvars or name in code.co_freevars
        ):  # This loads the cell for a closure.
            yield "push_null", None
        else:
            yield "load_local", name
