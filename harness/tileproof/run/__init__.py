"""Selecting cases, running them and making their results."""
