"""Changes to a reference, each of which is a fault that real kernels have.

A diagnosis looks for the one that reproduces a wrong output, and `tileproof mutate` plants them.
"""
