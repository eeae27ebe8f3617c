"""The budget that is traced from a reference. docs/traced.md gives the method."""
