"""Computing goldens (the expected outputs and their allowed errors), and storing them on disk."""
