"""Error budgets: how far a right kernel's result may lie from the golden."""
