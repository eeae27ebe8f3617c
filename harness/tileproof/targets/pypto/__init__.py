"""The PyPTO target, with all of PyPTO's limits and function names."""
