"""Train with Megatron-LLM's flags, alone or under torchrun."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parent / "start.py"))["start"](__file__)
