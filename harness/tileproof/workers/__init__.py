"""Worker processes, so that a crash or a hang costs only one task. Nothing here knows what a case is."""
