"""`python -m megatron_lite`, which is how the launcher starts its nodes and ranks."""

from megatron_lite.cli.main import main

main()
