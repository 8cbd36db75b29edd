"""`megatron-lite repo`: where the Megatron-LLM entry points are."""

from pathlib import Path


def command() -> None:
    """Print the folder that a Megatron workflow names as $repo."""
    print(Path(__file__).resolve().parents[1] / "scripts")
