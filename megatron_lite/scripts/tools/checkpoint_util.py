"""Cut a checkpoint for another layout."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.checkpoint_util import main

if __name__ == "__main__":
    run_script(main)
