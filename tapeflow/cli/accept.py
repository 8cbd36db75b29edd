"""`tapeflow accept`"""

from tapeflow.cli.confirm import confirm, print_results
from tapeflow.cli.options import Request, Yes
from tapeflow.errors import abridged, warn
from tapeflow.report.terminal import say
from tapeflow.report.text import plural
from tapeflow.state.assess import wants_resume
from tapeflow.state.changes import accept, apply, missing_outputs
from tapeflow.state.fingerprint import Known
from tapeflow.state.staleness import Assessment
from tapeflow.state.store import Store
from tapeflow.workflow.graph import Node


def command(request: Request, yes: Yes = False) -> None:
    """Keep stale results after a harmless edit, and let a failed .resume=true task resume in spite of one."""
    graph, matches = request.select()
    store = Store(graph)
    assessments = store.assess(matches)
    nodes = [node for node in matches if _is_acceptable(store, node, assessments[node.key])]
    if not nodes:
        say("Nothing to accept.")
        return
    print_results(nodes, _as_vouched_for(store, nodes, assessments))
    confirm(f"Accept {plural(len(nodes), 'realization')}?", yes)
    after = apply(store, accept, nodes)
    say(f"Accepted {plural(len(nodes), 'realization')}.")
    if waiting := [node.key for node in nodes if after[node.key].state == "stale"]:
        warn(f"still stale, as what they read is not done: {abridged(waiting)}", hint="`tapeflow why` shows the root.")


def _as_vouched_for(store: Store, nodes: list[Node], assessments: Known) -> Known:
    """Behind an input that "may change" there can be one that has, which shows once its parent counts as done."""
    shown, accepted = dict(assessments), dict(assessments)
    for node in nodes:
        if record := assessments[node.key].record:
            if (found := store.assessor.judge(node, record, accepted)).reasons:
                shown[node.key] = found
            accepted[node.key] = Assessment("done", (), record, record.lineage)
    return shown


def _is_acceptable(store: Store, node: Node, found: Assessment) -> bool:
    if found.state == "failed":
        return wants_resume(node) and not found.lineage
    if found.state != "stale":
        return False
    if missing := missing_outputs(store, node):
        warn(f"{missing.message}, so it cannot be accepted")
    elif not found.record:
        warn(f"{node.key} has no record to accept", hint="If its outputs are good, use `tapeflow mark-done`.")
    return bool(found.record and not missing)
