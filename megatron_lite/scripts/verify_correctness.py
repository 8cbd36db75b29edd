"""Compare a checkpoint's logits and loss with those of transformers."""

from megatron_lite.cli.main import run_script
from megatron_lite.cli.megatron.verify_correctness import main

if __name__ == "__main__":
    run_script(main)
