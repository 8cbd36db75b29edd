"""Train with Megatron-LLM's flags, alone or under torchrun."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.finetune import main

if __name__ == "__main__":
    run_script(main)
