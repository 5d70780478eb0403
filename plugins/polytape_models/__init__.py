"""Models built on Polytape."""
