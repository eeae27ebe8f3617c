"""The PyPTO target. All of PyPTO's rules and spellings are here."""
