"""Reading PyPTO's case tables."""
