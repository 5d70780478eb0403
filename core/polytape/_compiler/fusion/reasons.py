"""The reasons for which a value is stored in memory. A profile prints these texts."""

from __future__ import annotations

from enum import StrEnum


class Reason(StrEnum):
    # The value has to be in memory, whatever the cost.
    RESULT = "a result"
    STATE = "new state"
    STATE_COPY = "new state, while the old is still needed"
    HOISTED = "hoisted, and kept from run to run"
    HOST = "the host runs the op, or drives its loop or branch"
    LAYOUT = "stored in the layout that a matmul needs"
    IN_PLACE = "it is then updated in place"

    # The producer and the consumer cannot be one kernel.
    NO_EPILOGUE = "this kernel cannot take its consumer as an epilogue"
    NO_PROLOGUE = "its consumer's kernel cannot take this work as a prologue"
    GEMM_OPERAND = "a matmul reads each element of its operands many times"
    GEMM_AND_REDUCTION = "a matmul cannot share a kernel with a reduction of its result"
    OTHER_AXES = "its consumer reduces along other axes"
    OTHER_SIZE = "its consumer has a different number of elements"
    SPLIT_REDUCTION = "a long reduction is split among workgroups"
    OTHER_THREADS = "its consumer reads it at other indices, through a view or a gather"
    CYCLE = "its consumer also depends on a later kernel"
    UNSUPPORTED = "the device cannot run it in one kernel with its consumer"

    # One kernel would pass a limit.
    BINDINGS = "one kernel would need more bindings than the device has"
    KERNEL_LENGTH = "one kernel would have too many ops or nested views"
    RECOMPUTATION_DEPTH = "its consumer already recomputes the work of several kernels"

    # One kernel would be slower.
    COST = "recomputing it in its consumers is estimated to cost more"
    SAVED = "its consumers recompute other values from it"
    PARALLEL_GEMMS = "two matmuls are kept independent, so that they can share a launch"
    STATE_UPDATES = "updates of state are kept apart, so that they can share a launch"
    OTHER_PRODUCER = "its consumer is fused with another of its producers"
