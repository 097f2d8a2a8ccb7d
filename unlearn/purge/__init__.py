"""Remove erased data from the weights, by a short and hard retraining on the retained data."""
