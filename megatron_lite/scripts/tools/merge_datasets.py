"""Join the .bin/.idx pairs of a folder."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.merge_datasets import main

if __name__ == "__main__":
    run_script(main)
