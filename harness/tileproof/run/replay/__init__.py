"""Shrinking a failing case, and writing a script that reproduces it."""
