"""Tokenize a corpus into Megatron's .bin/.idx files."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.preprocess_data import main

if __name__ == "__main__":
    run_script(main)
