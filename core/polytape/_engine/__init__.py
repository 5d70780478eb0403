"""`Engine` and `Program`, the user-facing layer over the runtime."""
