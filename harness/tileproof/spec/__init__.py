"""Operator specs, their cases, and the inputs of a case."""
