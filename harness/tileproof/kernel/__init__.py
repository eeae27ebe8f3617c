"""The tile language, its schedules, tiling and the memory plan."""
