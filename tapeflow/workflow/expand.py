"""From a workflow and some of its plans to the graph, working backwards from the goals."""

from collections.abc import Callable, Sequence

from tapeflow.workflow.findings import Findings
from tapeflow.workflow.graph import Graph, Node, Workflow
from tapeflow.workflow.limits import long_chains
from tapeflow.workflow.plans import Goal, goals
from tapeflow.workflow.realize import Choices, Realizer
from tapeflow.workflow.values import Graft, subset_point


def expand(workflow: Workflow, plans: Sequence[str] = ()) -> Graph:
    """The union of these plans; with none named, of all the workflow's."""
    findings = Findings()
    lines = goals(workflow, plans, findings)
    findings.raise_errors()
    graph = expand_goals(workflow, lines, findings)
    findings.raise_errors()
    return graph


def expand_goals(workflow: Workflow, lines: list[list[Goal]], findings: Findings) -> Graph:
    realizer = Realizer(workflow)
    reached: list[Node] = []
    with long_chains():
        for line in lines:
            found = [node for goal in line for node in _reach(workflow, realizer, goal, findings)]
            if line and not found and not line[0].one_off:
                findings.error("this line selects nothing", line[0].span, "Name branches that this task can take.")
            reached += found
    # What was worked out on the way to a realization that a graft then ruled out is not needed.
    everything = Graph(workflow, list(realizer.nodes.values()), ())
    return Graph(workflow, everything.with_ancestors(reached), tuple(findings.warnings))


def _reach(workflow: Workflow, realizer: Realizer, goal: Goal, findings: Findings) -> list[Node]:
    task = goal.task
    realizer.subsets = goal.subsets
    choices = realizer.baselines.copy()
    if workflow.directives.plan_globs:
        choices |= {subset_point(point): " ".join(sorted(goal.subsets.get(point, ()))) for point in realizer.baselines}
    allowed = {point: branches for point, branches in goal.allowed.items() if branches and point in task.points}
    widen = _one_off(workflow, allowed, choices) if goal.one_off else None
    found = [result for result, _ in realizer.explore(task, realizer.realize, choices, allowed, widen)]

    nodes = [node for node in found if isinstance(node, Node)]
    if len(nodes) < len(found) and not (nodes and goal.one_off):
        graft = next(graft for graft in found if isinstance(graft, Graft))
        findings.warn(
            f"task '{task.name}' is left out under the branches where the source of this graft lacks its branch point",
            graft.span,
            "Graft the outer branch point as well, or select only the outer branch that holds this one.",
        )
    if barred := {point for point, branches in goal.allowed.items() if not branches}:
        return [node for node in nodes if barred.isdisjoint(node.branches)]
    return nodes


def _one_off(workflow: Workflow, free: dict[str, Sequence[str]], choices: Choices) -> Callable[[str], Sequence[str]]:
    """The branches that a branch point may take: any, until another has taken one that is not free."""
    declared = workflow.branch_points
    costless = {point: set(free.get(point, branches[:1])) for point, branches in declared.items()}

    def branches(point: str) -> Sequence[str]:
        spent = any(choices[other] not in names for other, names in costless.items())
        return (free if spent else declared).get(point, ())

    return branches
