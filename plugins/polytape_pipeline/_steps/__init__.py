"""The kinds of steps that a stage consists of."""
