"""The counters that synchronize the stages of a persistent kernel.

WGSL itself guarantees no memory ordering between workgroups. On Vulkan, wgpu gives `storageBarrier`
device scope, which covers the buffers that are marked `@coherent`.
"""

from __future__ import annotations

from polytape.plugin import PersistentKernel

FEATURE = "memory-decoration-coherent"
_STAGES = 127
_COUNTER_STRIDE = 32  # In words. A cache line for each counter avoids false sharing.
BYTES = 4 * _COUNTER_STRIDE * (_STAGES + 1)
MAX_BODIES = 24  # Compile time grows faster than a kernel's length.
LOCAL_BYTES = 16  # For the ticket.

VARIABLE = (
    f"@coherent var<storage, read_write> counters: array<array<atomic<u32>, {_COUNTER_STRIDE}>>;"
)
STATEMENTS = PersistentKernel(
    _STAGES,
    finish="finish_stage(thread, {stage});",
    wait="wait_for_stage(thread, {stage}, {count});",
    reset="reset_counters(thread, {stage}, {count});",
)
HELPERS = """var<workgroup> ticket: u32;
fn take_ticket(thread: u32) -> u32 {
  if (thread == 0) { ticket = atomicAdd(&counters[0][0], 1u); }
  return workgroupUniformLoad(&ticket);
}
fn force_evaluation(word: u32) {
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
fn reset_counters(thread: u32, stage: u32, count: u32) {
  if (thread == 0 && atomicAdd(&counters[stage + 1][0], 1u) == count - 1) {
    for (var n = 0u; n <= stage + 1; n++) { atomicStore(&counters[n][0], 0u); }
  }
}"""
