"""Convert a Hugging Face model to a release checkpoint."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.hf_to_megatron import main

if __name__ == "__main__":
    run_script(main)
