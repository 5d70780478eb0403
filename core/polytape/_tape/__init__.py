"""The tape: its data model, file format, verifier, text listing and NumPy interpreter."""
