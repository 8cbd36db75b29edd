"""Questions about a run that need neither data nor a GPU."""
