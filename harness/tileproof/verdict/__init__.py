"""Comparing an output with its golden, and saying what went wrong."""
