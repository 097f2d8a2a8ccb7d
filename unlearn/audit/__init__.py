"""Audit whether a model has forgotten, at its output and in its representation (Yong, Ong and Chan 2026)."""
