"""Syntax tree to graph; reads no task state."""
