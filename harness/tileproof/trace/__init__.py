"""Runs a reference in fp64 one step at a time, so that each step can be recorded, rounded or changed."""
