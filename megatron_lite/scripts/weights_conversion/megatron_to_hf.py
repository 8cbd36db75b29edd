"""Export a checkpoint as a Hugging Face model."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.megatron_to_hf import main

if __name__ == "__main__":
    run_script(main)
