"""Ops that rearrange elements in a way that is known at compile time."""
