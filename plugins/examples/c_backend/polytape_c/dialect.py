"""The C dialect. A kernel becomes a function for one thread, which `launch` calls for each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from polytape.plugin import Dialect

THREADS = 256
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {"bool": "_Bool", "float32": "float", "float64": "double"}
_TYPES |= {name: f"{name}_t" for name in _INTEGERS}

# The runtime that the kernels of a library share. If a kernel has no barrier, its threads run one
# after another. Otherwise each thread is a coroutine, which yields to the next at a barrier.
RUNTIME = (
    f"""
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#define THREADS {THREADS}
#define STACK (64 << 10)
#define max(a, b) ((a) > (b) ? (a) : (b))
#define min(a, b) ((a) < (b) ? (a) : (b))
#define BITCAST(To, From, x) ((union {{ From from; To to; }}){{x}}).to
{"".join(f"typedef struct {{ {name} x, y, z, w; }} {name}_4; " for name in _TYPES.values())}
"""
    + """
typedef void Thread(char** slots, int* scalars, int launch_id, int thread_id);
typedef struct {
  Thread* body; char** slots; int* scalars;
  int launch_id, thread_id, done[THREADS];
  ucontext_t scheduler, threads[THREADS];
  char stacks[THREADS][STACK];
} Workgroup;
static _Thread_local Workgroup* group;

static void barrier(void) { swapcontext(&group->threads[group->thread_id], &group->scheduler); }

static void start(void) {
  int me = group->thread_id;
  group->body(group->slots, group->scalars, group->launch_id, me);
  group->done[me] = 1;
}

static void run_together(int threads) {
  for (int i = 0; i < threads; i++) {
    ucontext_t* context = &group->threads[i];
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = group->stacks[i], .ss_size = STACK};
    context->uc_link = &group->scheduler;
    makecontext(context, start, 0);
    group->done[i] = 0;
  }
  for (int left = threads; left;)
    for (int turn = 0; turn < threads; turn++) {
      int i = group->launch_id % 2 ? turn : threads - 1 - turn; /* Vary it, to expose races. */
      if (!group->done[i]) {
        group->thread_id = i;
        swapcontext(&group->scheduler, &group->threads[i]);
        left -= group->done[i];
      }
    }
}

/* Returns 0, or 1 if there is no memory for the threads' stacks. */
static int launch(Thread* body, int threads, int barriers, char** slots, int* scalars, int count) {
  if (barriers && !(group = malloc(sizeof(Workgroup)))) return 1;
  for (int id = 0; id < count; id++) {
    if (barriers) {
      group->body = body, group->slots = slots, group->scalars = scalars, group->launch_id = id;
      run_together(threads);
    } else {
      for (int i = 0; i < threads; i++) body(slots, scalars, id, i);
    }
  }
  if (barriers) free(group);
  return 0;
}
"""
)


def _float32_forms() -> dict[str, str]:
    """Return formats for the float32 versions of C's math functions, such as `expf`."""
    calls = {op: form for op, form in Dialect.OPS.items() if form and ":" not in op}
    library = {op: form for op, form in calls.items() if form.startswith((f"{op}(", "fabs("))}
    return {f"{op}:float32": form.replace("(", "f(", 1) for op, form in library.items()}


class CDialect(Dialect):
    TYPES: ClassVar[Mapping[str, str]] = _TYPES
    VECTOR_TYPE = "{}_4"
    VECTOR = "({T}){{{0}}}"
    BARRIER = "barrier();"
    OPS: ClassVar[Mapping[str, str | None]] = {
        **Dialect.OPS,
        **_float32_forms(),
        "bitcast": "BITCAST({T}, {S}, {0})",
        "to_half": "BITCAST(uint16_t, _Float16, (_Float16){0})",
        "from_half": "BITCAST(_Float16, uint16_t, {0})",
    }

    def frame(self, name: str, body: list[str]) -> str:
        kernel = self.kernel
        head = [
            f"{self.pointer(slot)} slot{i} = ({self.pointer(slot)})slots[{i}];"
            for i, slot in enumerate(kernel.slots)
        ]
        for local, length in kernel.locals.items():
            element = self.type(local.dtype, local.width)
            head.append(f"static _Thread_local {element} {self.local_name(local)}[{length}];")
        barriers = int(any(self.BARRIER in line for line in body))
        lines = [
            f"static void {name}_one(char** slots, int* scalars, int launch_id, int thread_id) {{",
            *(f"  {line}" for line in head),
            *body,
            "}",
            f"int {name}(char** slots, int* scalars, int count) {{",
            f"  return launch({name}_one, {kernel.threads}, {barriers}, slots, scalars, count);",
            "}\n",
        ]
        return "\n".join(lines)

    def scalar(self, position: int) -> str:
        return f"scalars[{position}]"

    def number(self, value: np.generic) -> str:
        return str(int(value.item())) if value.dtype.kind == "b" else super().number(value)

    def from_bits(self, bits: int, dtype: np.dtype) -> str:
        return f"BITCAST({self.type(dtype)}, uint{8 * dtype.itemsize}_t, {bits:#x}ULL)"
