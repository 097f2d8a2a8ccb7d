"""HTTP services for the provider and the operator."""
