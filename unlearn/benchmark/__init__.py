"""Compare methods over requests and seeds."""
