"""The transformer; knows nothing of ranks."""
