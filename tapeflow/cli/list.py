"""`tapeflow list`"""

import sys

import msgspec

from tapeflow.cli.options import Json, Request


def command(request: Request, as_json: Json = False) -> None:
    """List the realizations that the plans select, dependencies first."""
    _, nodes = request.select()
    if as_json:
        rows = [{"task": node.task.name, "realization": node.name, "branches": node.branches} for node in nodes]
        print(msgspec.json.encode(rows).decode())
    else:
        sys.stdout.write("".join([f"{node.key}\n" for node in nodes]))
