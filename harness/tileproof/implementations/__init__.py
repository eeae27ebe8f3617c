"""An implementation is the code under test. `registry.py` lists the classes."""
