"""`jit`: records a function, and guards the recording with checks of what the function read.

function    The `Jit` wrapper: looks a call up, and replays or records it.
capture     Runs the function once. The recorder logs its ops, and the tracer its Python reads.
tracer      Follows the bytecode, with `bytecode`, `shadow`, `operations` and `untraced`.
state       The log of the Python state that was read and written, in terms of `slots`.
guards      Compiles the reads into a function that is checked before each replay.
effects     Rebuilds the result and repeats the writes after each replay.
recording   The graph and its replay, with `backward` for gradients and `export` for tapes.
"""
