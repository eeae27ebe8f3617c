"""Making a failure small, and writing a script that shows it."""
