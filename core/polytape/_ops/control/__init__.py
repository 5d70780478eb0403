"""Control flow: ops whose attributes are graphs, and the functions that record them."""
