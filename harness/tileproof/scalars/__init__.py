"""Data types, typed scalars and rounding."""
