"""The kinds of step that a stage is made of."""
