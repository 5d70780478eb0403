"""Reduction templates."""
