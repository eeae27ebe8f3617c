"""Stress cases: the sizes and values that find real bugs, made from one ordinary case of any operator."""
