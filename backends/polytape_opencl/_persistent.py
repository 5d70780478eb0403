"""The counters that synchronize the stages of a persistent kernel, using NVIDIA's PTX."""

from __future__ import annotations

from polytape.plugin import PersistentKernel

_STAGES = 127
_COUNTER_STRIDE = 32  # In words. A cache line for each counter avoids false sharing.
BYTES = 4 * _COUNTER_STRIDE * (_STAGES + 1)
MAX_BODIES = 24  # Compile time grows faster than a kernel's length.

PARAMETER = "__global uint* counters"
START = "__local int ticket; const int launch_id = take_ticket(counters, &ticket);"
STATEMENTS = PersistentKernel(
    _STAGES,
    finish="finish_stage(counters, {stage});",
    wait="wait_for_stage(counters, {stage}, {count});",
    reset="reset_counters(counters, {stage}, {count});",
)
HELPERS = f"""#ifndef STAGE
#define STAGE(n) (counters + {_COUNTER_STRIDE} * ((n) + 1))
inline int take_ticket({PARAMETER}, __local int* ticket) {{
  if (get_local_id(0) == 0) *ticket = atomic_inc(counters);
  barrier(CLK_LOCAL_MEM_FENCE);
  return *ticket;
}}
inline void finish_stage({PARAMETER}, int stage) {{
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"((ulong)STAGE(stage)) : "memory");
}}
inline void wait_for_stage({PARAMETER}, int stage, uint count) {{
  for (uint done = 0; get_local_id(0) == 0 && done < count;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
      : "=r"(done) : "l"((ulong)STAGE(stage)) : "memory");
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}}
inline void reset_counters({PARAMETER}, int stage, uint count) {{
  if (get_local_id(0) == 0 && atomic_inc(STAGE(stage)) == count - 1)
    for (int n = -1; n <= stage; n++) atomic_xchg(STAGE(n), 0);
}}
#endif
"""
