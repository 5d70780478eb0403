"""Loads the installed plugins, and looks up the backends, passes and importers that they add."""
