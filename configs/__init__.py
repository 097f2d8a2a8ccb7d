"""Recipes for `otk fit --config NAME` and the other commands."""
