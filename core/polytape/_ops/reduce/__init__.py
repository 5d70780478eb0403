"""Reductions and prefix scans."""
