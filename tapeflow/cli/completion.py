"""Shell completion of the names that a workflow defines. argcomplete calls these with the arguments typed so far."""

from argparse import Namespace

from tapeflow.errors import TapeflowError
from tapeflow.workflow.expand import expand
from tapeflow.workflow.graph import Workflow
from tapeflow.workflow.load import load_workflow


def complete_plan(parsed_args: Namespace, **_: object) -> list[str]:
    try:
        return [plan.name for plan in _workflow(parsed_args).plans if plan.name]
    except TapeflowError:
        return []


def complete_pattern(prefix: str, parsed_args: Namespace, **_: object) -> list[str]:
    try:
        workflow = _workflow(parsed_args)
        return [node.key for node in expand(workflow, parsed_args.plans).nodes] if "/" in prefix else [*workflow.tasks]
    except TapeflowError:
        return []


def _workflow(typed: Namespace) -> Workflow:
    return load_workflow(typed.file if isinstance(typed.file, str) else "", typed.configs, typed.settings)
