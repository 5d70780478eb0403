"""Graph rewrites, which take a graph and return an equivalent one. `rewrites.py` orders them."""
