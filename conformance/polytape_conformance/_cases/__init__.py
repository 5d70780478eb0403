"""The cases, a file a kind."""
