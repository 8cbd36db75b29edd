"""ducttape's mode `env`"""

import shlex

from tapeflow.cli.options import Request
from tapeflow.report.terminal import say
from tapeflow.state.store import Store


def command(request: Request) -> None:
    """Print the variables of each match, in a form that bash can read."""
    graph, nodes = request.select()
    store = Store(graph)
    for node in nodes:
        say((f"# {node.key}", "dim"))
        for name, value in store.variables(node).items():
            say(f"{name}={shlex.quote(value)}")
