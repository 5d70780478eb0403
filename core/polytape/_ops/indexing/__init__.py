"""Ops that select or reorder elements by indices that are known only at run time."""
