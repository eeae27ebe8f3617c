"""Comparing an output with its golden, and explaining a failure."""
