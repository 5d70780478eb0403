"""Builds the manual: `make docs`."""
