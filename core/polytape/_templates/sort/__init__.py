"""Stable merge sorts along an axis."""
