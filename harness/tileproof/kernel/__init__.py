"""The tile language, its schedules, and the tile programs that they build."""
