"""The work behind `tileproof golden`."""
