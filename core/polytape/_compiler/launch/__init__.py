"""Code generation: turns tasks into the printed kernels and the launches of a plan."""
