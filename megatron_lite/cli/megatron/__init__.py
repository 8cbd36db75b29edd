"""Megatron-LLM's command lines, translated to the native commands."""
