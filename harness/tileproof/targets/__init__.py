"""A target is a kernel language. It decides which tiles are allowed, and writes a tile program as source code."""
