"""The counters through which a chain's workgroups wait for each other, in NVIDIA's PTX."""

from __future__ import annotations

from polytape.plugin import Chaining

_STAGES = 127
_APART = 32  # In words: waiting at one counter should not slow the counting at another.
BYTES = 4 * _APART * (_STAGES + 1)
LENGTH = 24  # A kernel's time to compile grows faster than its length.

PARAMETER = "__global uint* counters"
START = "__local int ticket; const int launch_id = take_ticket(counters, &ticket);"
STATEMENTS = Chaining(
    _STAGES,
    finish="finish_stage(counters, {stage});",
    wait="wait_for_stage(counters, {stage}, {count});",
    reset="finish_chain(counters, {stage}, {count});",
)
HELPERS = f"""#ifndef STAGE
#define STAGE(n) (counters + {_APART} * ((n) + 1))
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
inline void finish_chain({PARAMETER}, int stage, uint count) {{
  if (get_local_id(0) == 0 && atomic_inc(STAGE(stage)) == count - 1)
    for (int n = -1; n <= stage; n++) atomic_xchg(STAGE(n), 0);
}}
#endif
"""
