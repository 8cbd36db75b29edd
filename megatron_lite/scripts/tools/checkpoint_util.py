"""Cut a checkpoint for another layout."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "start.py"))["start"](__file__)
