"""The budget that is traced from a reference. docs/accuracy.md gives the method."""
