"""Vertical (producer-consumer) fusion, which never computes an element twice.

    before:  [%1 = matmul(%0, %w)]  [%2 = add(%1, %b)]  [%3 = relu(%2)]    three kernels
    after:   [%1 = matmul(%0, %w);   %2 = add(%1, %b);   %3 = relu(%2)]    a GEMM with an epilogue

The pass visits the commands in tape order. A command joins the group that produces one of its
operands if each thread then needs only elements that it computes itself, which the index
arithmetic proves. That always saves memory traffic, so the pass does not consult the cost model.
"""

from __future__ import annotations

from collections import defaultdict

from polytape._base.op import Contraction, Gather, Reduction
from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.fusion_graph import FusionGraph, FusionGroup, Rejected
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import is_elementwise, is_reduction, is_view
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import any_index
from polytape._tape.graph import Command
from polytape._templates.fused import leaves
from polytape._templates.gemm.gemv_config import MAX_VECTORS
from polytape._templates.reduce.problem import Space

_MAX_DEFERRED = 32
_SMALL_GEMM_ELEMENTS = 1 << 14
_MIN_SPLIT_COLUMN = 1024
_MAX_WHOLE_ROW = 1 << 20


def fuse_vertically(fusion: FusionGraph) -> None:
    """Put every command of an empty fusion graph into a group."""
    fuser = _Fuser(fusion)
    for command in fusion.flow.commands:
        fuser.visit(command)


class _Fuser:
    def __init__(self, fusion: FusionGraph) -> None:
        self.fusion, self.flow, self.graph = fusion, fusion.flow, fusion.graph
        # The expression trees that will go wherever the only user of their result goes.
        self.deferred: dict[int, list[Command]] = {}
        # A group's level is above the levels of the groups that it reads, which rules out cycles.
        # It is final once the group has a consumer.
        self.level: dict[FusionGroup, int] = defaultdict(int)
        self.has_consumer: set[FusionGroup] = set()

    def visit(self, command: Command) -> None:
        """Place the command, together with the deferred commands that compute its operands."""
        operands = sorted(self.flow.reads(command))
        tree = [*(c for value in operands for c in self.deferred.pop(value, ())), command]
        loads = self.flow.loads(tree)
        if self._can_defer(tree, loads):
            self.deferred[command.result] = tree
            return

        own, producer = self._new_group(command), self.fusion.producer
        producers = dict.fromkeys(producer[value] for value in sorted(loads) if value in producer)
        rejections = {group: _check_templates(group, own) for group in producers}
        for group in sorted(producers, key=lambda group: -self.level[group]):
            rejections[group] = rejections[group] or self._try_join(group, own, tree)
            if rejections[group] is None:
                break
        else:
            group = own
            if own.kind in ("gemm", "opaque") or self._try_join(own, own, tree):
                self._commit(own, tree, [])
        for value in filter(producer.__contains__, loads & group.loads):
            rejected = rejections.get(producer[value]) or Rejected(Reason.OTHER_PRODUCER)
            self.fusion.reject(value, tree, rejected.reason)

    def _can_defer(self, tree: list[Command], loads: set[int]) -> bool:
        """Return whether the tree should be placed with its only user, and so never be stored."""
        flow, command = self.flow, tree[-1]
        if not is_elementwise(command) or command.result in flow.results:
            return False
        (user, *other_users), size = flow.users[command.result], flow.elements(command.result)
        views = {view for _, view, base in flow.operands[user] if base == command.result}
        large_temporaries = [
            v for v in loads if v in self.fusion.producer and flow.elements(v) >= size
        ]
        return (
            not other_users
            and (is_elementwise(user) or is_reduction(user))
            and not (isinstance(user.op.lowering, Gather) and user.operands[0] in views)
            # The user reads no element twice, as a broadcast or a stencil would.
            and sum(map(flow.elements, views)) <= size
            # Combining several temporaries at once lets their memory be reused sooner.
            and len(large_temporaries) <= 1
            and len(loads) * len(user.operands) <= self.fusion.spec.bindings - 2
            and len(tree) < _MAX_DEFERRED
            and not self._joins_parallel_gemms(user, loads)
            and flow.is_traceable([*tree, user])
            and not self.fusion.spans_partitions([command, user])
        )

    def _joins_parallel_gemms(self, user: Command, loads: set[int]) -> bool:
        """Return whether the user combines a small GEMM's result with that of another GEMM.

        It can then be in neither kernel, so the work before it is better left in an epilogue.
        """
        groups = [self.fusion.producer[value] for value in loads if value in self.fusion.producer]
        if len(groups) != 1 or not self._is_small_gemm(groups[0]):
            return False
        origins = {self._first_of_chain(value) for value in self.flow.reads(user)}
        commands = (self.graph.producers.get(value) for value in origins)
        return sum(x is not None and isinstance(x.op.lowering, Contraction) for x in commands) > 1

    def _first_of_chain(self, value: int) -> int:
        """Return the value from which elementwise commands of one operand compute this one."""
        command = self.graph.producers.get(value)
        while command in self.flow.elementwise and len(self.flow.reads(command)) == 1:
            (value,) = self.flow.reads(command)
            command = self.graph.producers.get(value)
        return value

    def _new_group(self, command: Command) -> FusionGroup:
        """Return the empty group that the command would start."""
        lowering, spec = None if command.op.effects else command.op.lowering, self.fusion.spec
        if isinstance(lowering, Reduction):
            space = Space.of(self.graph, command)
            row = any_index("row", space.rows)
            element = space.flat(row, any_index("column", space.length))
            positions = {space.rows: row, space.rows * space.length: element}
            return FusionGroup("reduction", positions, is_split=_is_split(space, spec))
        if not (is_elementwise(command) or isinstance(lowering, Contraction)):
            return FusionGroup("opaque", {})
        size = self.flow.size(command.result)
        positions = {size: any_index("element", size)}
        if isinstance(lowering, Contraction):
            return FusionGroup("gemm", positions)
        return FusionGroup("elementwise", positions, command in self.flow.state_updates)

    def _try_join(
        self, group: FusionGroup, own: FusionGroup, tree: list[Command]
    ) -> Rejected | None:
        """Put the tree into `group`, with as many of its other producers as can come along."""
        size, level, producer = own.size, self.level, self.fusion.producer
        thread_local = self._thread_local_producers(group, size, tree)
        if not thread_local.pop(group, True):
            return Rejected(Reason.OTHER_THREADS)
        same_level = [other for other in thread_local if level[other] == level[group]]
        if any(other.kind == "gemm" for other in same_level) and self._is_small_gemm(group):
            return Rejected(Reason.PARALLEL_GEMMS)

        mergeable = [
            other
            for other, is_local in thread_local.items()
            if is_local
            and other not in self.has_consumer
            and _can_merge(group, other, own)
            # An early reduction stays early, because later groups may need it in order to fuse.
            and (other.kind == "elementwise" or level[other] >= level[group])
            and all(producer.get(value) is not group for value in other.loads)
        ]
        for merged in (mergeable, mergeable[:1], []):
            added = [*(command for other in merged for command in other.commands), *tree]
            rejected = self._check_addition(group, added)
            if rejected is None:
                self._commit(group, tree, merged)
                break
        return rejected

    def _is_small_gemm(self, group: FusionGroup) -> bool:
        """Return whether the group is a GEMM that does not fill the device alone."""
        if group.kind != "gemm":
            return False
        matmul = next(c for c in group.commands if isinstance(c.op.lowering, Contraction))
        result = hint(self.graph.values[matmul.result])
        # A GEMV's grid does not grow with its number of vectors.
        vectors = min(result.shape[-2:])
        return result.size <= _SMALL_GEMM_ELEMENTS * (vectors if vectors <= MAX_VECTORS else 1)

    def _thread_local_producers(
        self, group: FusionGroup, size: int, tree: list[Command]
    ) -> dict[FusionGroup, bool]:
        """Tell for each producer whether a thread of `group` reads only its own elements of it."""
        inside = set(tree)
        roots = self.flow.sources(tree[-1], group.positions[size])
        elements = leaves(
            self.graph,
            roots,
            lambda command: command in inside or is_view(command),
            self.flow.sources,
        )
        thread_local: dict[FusionGroup, bool] = {}
        for value, index in sorted(elements, key=lambda element: element[0]):
            producer = self.fusion.producer.get(value)
            if producer is not None:
                is_own = group.positions.get(self.flow.size(value)) == index
                thread_local[producer] = thread_local.get(producer, True) and is_own
        return thread_local

    def _check_addition(self, group: FusionGroup, added: list[Command]) -> Rejected | None:
        if group in self.has_consumer:
            producers = {self.fusion.producer.get(v, group) for v in self.flow.loads(added)}
            if any(self.level[other] >= self.level[group] for other in producers - {group}):
                return Rejected(Reason.CYCLE)
        commands = [*group.commands, *added]
        # Each further reduction of a split group needs a binding for its partial results.
        scratch = max(sum(map(is_reduction, commands)) - 1, 0) if group.is_split else 0
        return self.fusion.check_limits(commands, len(self.flow.live_outs(commands)) + scratch)

    def _commit(self, group: FusionGroup, tree: list[Command], merged: list[FusionGroup]) -> None:
        loaded = group.loads
        for other in merged:
            self.fusion.merge(group, other)
        self.fusion.add(group, tree)
        for value in group.loads - loaded:
            producer = self.fusion.producer.get(value)
            if producer is not None:
                self.has_consumer.add(producer)
                self.level[group] = max(self.level[group], self.level[producer] + 1)


def _is_split(space: Space, spec: DeviceSpec) -> bool:
    """Return whether the rows are too long, and too few, for each to stay within one workgroup."""
    per_workgroup = 1 << 14 if spec.cpu else min(64 * spec.threads, 1 << 16)
    rows, length = hint(space.rows), hint(space.length)
    if space.inner_rows != 1 and not spec.cpu:  # Coalesced loads take 32 rows for each workgroup.
        is_large = length >= _MIN_SPLIT_COLUMN and rows * length > per_workgroup
        if is_large and rows < 32 * spec.cores:
            return True
    return (
        length > min(max(per_workgroup, 256 * rows), _MAX_WHOLE_ROW)
        or space.length > _MAX_WHOLE_ROW
    )


def _can_merge(group: FusionGroup, other: FusionGroup, reader: FusionGroup) -> bool:
    """Return whether one kernel can run two independent groups, and then a reader of both."""
    rejected = _check_templates(group, other)
    if other.kind == "reduction" and rejected == Rejected(Reason.SPLIT_REDUCTION):
        return other.is_split and reader.kind == "elementwise"  # They share the one pass.
    return rejected is None


def _check_templates(group: FusionGroup, added: FusionGroup) -> Rejected | None:
    """Reject work for which the template of `group` has no place."""
    if group.kind == "opaque":
        return Rejected(Reason.NO_EPILOGUE)
    if added.kind == "opaque":
        return Rejected(Reason.NO_PROLOGUE)
    if added.kind == "gemm":
        return Rejected(Reason.GEMM_OPERAND)
    if group.is_state_update != added.is_state_update:
        return Rejected(Reason.STATE_UPDATES)
    if added.kind == "reduction":
        if group.kind == "gemm":
            return Rejected(Reason.GEMM_AND_REDUCTION)
        if group.positions != added.positions:
            return Rejected(Reason.OTHER_AXES)
        return Rejected(Reason.SPLIT_REDUCTION) if group.is_split else None
    (size,) = added.positions
    if size not in group.positions:
        return Rejected(Reason.OTHER_SIZE)
    if group.is_split and size != group.rows:
        return Rejected(Reason.SPLIT_REDUCTION)
    return None
