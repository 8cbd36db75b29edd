"""Filter and slice a corpus, and write it as JSON Lines."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.prepare_data import main

if __name__ == "__main__":
    run_script(main)
