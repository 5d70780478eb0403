"""The conformance cases, with one module for each kind."""
