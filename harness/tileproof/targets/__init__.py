"""A target is a kernel language: the tiles that it allows, and how a tile program is written in it."""
