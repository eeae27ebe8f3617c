"""The `tileproof` command."""

from tileproof.cli.parser import main

__all__ = ["main"]
