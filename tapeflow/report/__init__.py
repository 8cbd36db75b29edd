"""Events and graphs, shown to people."""
