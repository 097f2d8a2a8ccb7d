"""Save, load and export proxied models."""
