"""Goldens: computing them, and keeping them on disk."""
