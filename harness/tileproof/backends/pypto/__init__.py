"""Running PyPTO kernels on a card, or on PyPTO's interpreter."""
