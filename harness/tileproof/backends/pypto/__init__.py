"""Generating PyPTO source, and running it on a card or on PyPTO's interpreter."""
