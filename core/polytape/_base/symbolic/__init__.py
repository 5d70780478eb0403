"""Symbolic sizes, which stand for integers in shapes that are known only at run time.

polynomials  The algebra: canonical forms, evaluation, and a prover of inequalities.
guards       Decides comparisons at the example sizes, and keeps them as guards.
sizes        `Size` and `Real`, which act as `int` and `float` on top of these two.
history      Finds the sizes that change from call to call.
ranges       Python's `range` and slicing, for sizes.
"""
