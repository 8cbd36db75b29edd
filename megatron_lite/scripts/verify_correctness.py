"""Compare a checkpoint's logits and loss with those of transformers."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parent / "start.py"))["start"](__file__)
