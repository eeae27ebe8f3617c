"""From a selection of cases to their results."""
