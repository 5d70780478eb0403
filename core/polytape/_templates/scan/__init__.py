"""Prefix scans along an axis."""
