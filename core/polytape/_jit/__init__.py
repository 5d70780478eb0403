"""`jit`: recordings of functions, and the guards that say when one may be replayed."""
