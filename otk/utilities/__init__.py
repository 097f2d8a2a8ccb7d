"""Distributed execution, numerical precision and Trainer defaults."""
