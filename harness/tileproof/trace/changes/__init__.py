"""Changes to a reference, each of which imitates a fault that real kernels have.

A diagnosis looks for the change that reproduces a wrong output, and `tileproof mutate` plants them as faults.
"""
