"""Build networks by name, read their weights, and split them into encoder and head."""
