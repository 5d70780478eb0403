"""The lowest layer: dtypes, errors, the op record and small utilities."""
