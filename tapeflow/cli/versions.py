"""ducttape's mode `versions`"""

from tapeflow.cli.options import Request
from tapeflow.errors import short_path
from tapeflow.report.tables import print_table
from tapeflow.report.terminal import say
from tapeflow.report.text import moment
from tapeflow.state import attic
from tapeflow.state.packages import Packages, used_by
from tapeflow.state.store import Store


def command(request: Request) -> None:
    """List the versions of the matches' packages, and their earlier folders in the attic."""
    graph, nodes = request.select()
    store = Store(graph)
    if names := used_by(nodes):
        rows = [(name, store.packages.version(name), _checked_out(store.packages, name)) for name in names]
        print_table(("Package", "Version", "Checked out"), rows)
        say()
    if entries := [entry for node in nodes for entry in attic.entries(store.root, node.key)]:
        rows = [(entry.key, moment(entry.moved), short_path(entry.path)) for entry in entries]
        print_table(("Realization", "Replaced", "Now in"), rows)
    else:
        say("The attic holds no earlier folder of the matches.")


def _checked_out(packages: Packages, name: str) -> str:
    return packages.versioners[name].local_version(packages.folder(name)) if packages.is_built(name) else "not yet"
