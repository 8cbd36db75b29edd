"""Scoring models, and telling whether two differ."""
