"""The kernel language: index arithmetic, the IR, its builder and its printer.

A template is a Python function that calls `control`, `scalar` and `memory`. The active `Builder`
records those calls as statements of `ir`, and a backend's `Dialect` prints them as source code.
"""
