"""What every script here does: run its namesake in cli/megatron/, whichever Python it was started with.

A Megatron workflow calls `python` and `torchrun` by name, and those are another environment's unless ours is activated.
So this file imports nothing of ours at first, and keeps to syntax that an old interpreter reads.
"""

import importlib.util
import os
import sys


def start(script: str) -> None:
    arguments = ["--as-script", script, *sys.argv[1:]]
    if importlib.util.find_spec("megatron_lite"):
        from megatron_lite.cli.main import main

        main(arguments)
        return
    try:
        # The command knows its own interpreter, and tapeflow puts it on every task's PATH.
        os.execvp("megatron-lite", ["megatron-lite", *arguments])
    except OSError:
        print(
            f"error: {sys.executable} does not have megatron_lite, and there is no megatron-lite on the PATH. "
            "Activate the environment in which tapeflow is installed.",
            file=sys.stderr,
        )
        sys.exit(2)
