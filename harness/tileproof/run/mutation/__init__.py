"""Planting faults in kernels, to see whether the tests would notice."""
