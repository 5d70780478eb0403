"""The counters through which a chain's workgroups wait for each other.

WGSL itself orders nothing between workgroups. On Vulkan, wgpu gives `storageBarrier` the device's
scope, and that covers the buffers which are `@coherent`.
"""

from __future__ import annotations

from polytape.plugin import Chaining

FEATURE = "memory-decoration-coherent"
_STAGES = 127
_APART = 32  # In words: waiting at one counter should not slow the counting at another.
BYTES = 4 * _APART * (_STAGES + 1)
LENGTH = 24  # A kernel's time to compile grows faster than its length.
LOCAL_BYTES = 16  # For the ticket.

VARIABLE = f"@coherent var<storage, read_write> counters: array<array<atomic<u32>, {_APART}>>;"
STATEMENTS = Chaining(
    _STAGES,
    finish="finish_stage(thread, {stage});",
    wait="wait_for_stage(thread, {stage}, {count});",
    reset="finish_chain(thread, {stage}, {count});",
)
HELPERS = """var<workgroup> ticket: u32;
fn take_ticket(thread: u32) -> u32 {
  if (thread == 0) { ticket = atomicAdd(&counters[0][0], 1u); }
  return workgroupUniformLoad(&ticket);
}
fn needed(word: u32) {
  if (word == 1u) { atomicAdd(&counters[0][1], 1u); }
}
fn finish_stage(thread: u32, stage: u32) {
  storageBarrier();
  if (thread == 0) { atomicAdd(&counters[stage + 1][0], 1u); }
}
fn wait_for_stage(thread: u32, stage: u32, count: u32) {
  if (thread == 0) { while (atomicLoad(&counters[stage + 1][0]) < count) {} }
  storageBarrier();
}
fn finish_chain(thread: u32, stage: u32, count: u32) {
  if (thread == 0 && atomicAdd(&counters[stage + 1][0], 1u) == count - 1) {
    for (var n = 0u; n <= stage + 1; n++) { atomicStore(&counters[n][0], 0u); }
  }
}"""
