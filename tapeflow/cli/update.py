"""ducttape's mode `update`"""

from tapeflow.cli.options import Request
from tapeflow.report.terminal import say
from tapeflow.state.packages import used_by
from tapeflow.state.store import Store


def command(request: Request) -> None:
    """Move the matches' packages to their newest versions, and build them. What used an older one turns stale."""
    graph, nodes = request.select()
    packages, names = Store(graph).packages, used_by(nodes)
    for name in names:
        packages.update(name)
    packages.build(nodes, say)
    for name in names:
        say(f"Package {name} is at version {packages.version(name)}.")
    if not names:
        say("None of the matches uses a package.")
