"""Turning users' files into cases."""
