"""Deciding what runs when."""
