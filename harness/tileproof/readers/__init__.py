"""Readers turn a spec file, a case table or a model into cases. `registry.py` lists them."""
