"""ducttape's mode `explain`"""

from tapeflow.cli.options import Request
from tapeflow.errors import abridged
from tapeflow.report.tables import print_table
from tapeflow.report.terminal import say
from tapeflow.report.text import plural
from tapeflow.workflow.graph import Node, Task, Workflow


def command(request: Request) -> None:
    """Show which tasks and branches the plans reach, and which they leave out."""
    graph, matches = request.select()
    by_task: dict[str, list[Node]] = {} if request.patterns else {name: [] for name in graph.workflow.tasks}
    for node in matches:
        by_task.setdefault(node.task.name, []).append(node)
    for name, nodes in by_task.items():
        say((name, "bold"), f": {plural(len(nodes), 'realization') if nodes else 'no plan reaches it'}")
        if nodes:
            print_table((), _branch_rows(graph.workflow, nodes[0].task, nodes), indent="  ")


def _branch_rows(workflow: Workflow, task: Task, nodes: list[Node]) -> list[tuple[str, str, str]]:
    rows = []
    for point in sorted(task.points & workflow.branch_points.keys()):
        reached = {node.branches.get(point) for node in nodes}
        taken = [branch for branch in workflow.branch_points[point] if branch in reached]
        left = [branch for branch in workflow.branch_points[point] if branch not in reached]
        rows.append((point, abridged(taken), f"left out: {abridged(left)}" if left else ""))
    return rows
