"""tileproof's operator catalogue, a file for each family. It uses only tileproof's public names."""
