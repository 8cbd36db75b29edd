"""Shell completion of the names that a workflow defines."""

import typer

from tapeflow.errors import TapeflowError
from tapeflow.workflow.expand import expand
from tapeflow.workflow.graph import Workflow
from tapeflow.workflow.load import load_workflow


def complete_plan(context: typer.Context, incomplete: str) -> list[str]:
    try:
        return [plan.name for plan in _workflow(context).plans if plan.name]
    except TapeflowError:
        return []


def complete_task(context: typer.Context, incomplete: str) -> list[str]:
    try:
        workflow = _workflow(context)
        if "/" not in incomplete:
            return list(workflow.tasks)
        return [node.key for node in expand(workflow, context.params.get("plans") or ()).nodes]
    except TapeflowError:
        return []


def _workflow(context: typer.Context) -> Workflow:
    # While an option still lacks its value, the parser has not handed out the positional arguments.
    file = context.params.get("file") or next(iter(context.args), "")
    return load_workflow(file, context.params.get("configs") or (), context.params.get("settings") or ())
