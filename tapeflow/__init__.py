"""A workflow engine for .tape files."""
