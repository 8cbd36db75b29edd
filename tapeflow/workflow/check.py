"""Checking that a workflow's blocks fit together: calls, submitters, packages, summaries and bodies."""

import re
from collections.abc import Collection, Mapping

from tapeflow.errors import Span, abridged, suggest
from tapeflow.syntax import ast
from tapeflow.syntax.bash import expansions
from tapeflow.workflow.definitions import Definitions
from tapeflow.workflow.findings import Findings
from tapeflow.workflow.graph import Task, Workflow
from tapeflow.workflow.resolve import BROKEN
from tapeflow.workflow.values import Constant, walk

_BUILT_IN: dict[str, dict[str, tuple[str, ...]]] = {
    "submitter": {
        **dict.fromkeys(("shell", "cuda_shell", "slurm"), ()),
        **dict.fromkeys(("sge", "torque"), ("vmem", "walltime", "q")),
        "pbs": ("walltime", "cpus", "vmem"),
    },
    "versioner": {"git": ("repo", "ref"), "svn": ("repo", "rev"), "disk": ("path",)},
}
_ENGINE_VARIABLES = ("TASK", "REALIZATION", "CONFIGURATION", "THREAD_ID", "COMMANDS", "TASK_VARIABLES")
_ACTIONS = {"submitter": ("run",), "versioner": ("checkout", "repo_version", "local_version")}
_ASSIGNMENT = re.compile(
    r"(\w+)(?:\[[^\]\n]*\])?[+:]?=|\b(?:for|select|read|local|declare|mapfile|readarray|getopts|printf -v)\b(.*)"
)


def check_blocks(workflow: Workflow, definitions: Definitions, findings: Findings) -> None:
    for block in definitions.tasks.values():
        _check_header(block.header, workflow, findings)
        if isinstance(block, ast.Call):
            _check_call(block, definitions.functions, findings)
    for actions in [*workflow.submitters.values(), *workflow.versioners.values()]:
        if missing := [name for name in _ACTIONS[actions.kind] if name not in actions.actions]:
            message = f"{actions.kind} '{actions.name.text}' needs an action called {abridged(missing)}"
            findings.error(message, actions.name.span)

    submitters = required_params("submitter", workflow)
    for task in workflow.tasks.values():
        _check_task(task, workflow, submitters, findings)
    versioners = required_params("versioner", workflow)
    for package in workflow.packages.values():
        _check_header(definitions.packages[package.name].header, workflow, findings)
        if package.versioner:
            _check_use("versioner", package.versioner, package.span, package.dot_params, versioners, findings)
    for summary in workflow.summaries.values():
        for name in (part.task for part in summary.parts if part.task.text not in workflow.tasks):
            findings.error(f"there is no task '{name.text}'", name.span, suggest(name.text, workflow.tasks))


def _check_header(header: tuple[ast.Variable, ...], workflow: Workflow, findings: Findings) -> None:
    kinds: dict[str, str] = {}
    for variable in header:
        name = variable.name
        if name.text in kinds:
            message = f"this header already has the {kinds[name.text]} '{name.text}'"
            findings.error(message, name.span, "Each becomes a bash variable, so rename one of them.")
        kinds[name.text] = variable.kind
        if variable.kind == "package" and name.text not in workflow.packages:
            hint = suggest(name.text, workflow.packages) or "For a parameter, write :: in place of :."
            findings.error(f"there is no package '{name.text}'", name.span, hint)


def _check_call(call: ast.Call, functions: Mapping[str, ast.Function], findings: Findings) -> None:
    name = call.function.text
    if name not in functions:
        findings.error(f"there is no func '{name}'", call.function.span, suggest(name, functions))
        return
    wanted = {(variable.kind, variable.name.text): None for variable in functions[name].header}
    given = {(variable.kind, variable.name.text): variable.name.span for variable in call.header}
    hint = f"Make this header match the func's, at {functions[name].name.span}."
    for kind, variable in wanted:
        if (kind, variable) not in given:
            findings.error(f"func '{name}' needs the {kind} '{variable}'", call.function.span, hint)
    for (kind, variable), span in given.items():
        if (kind, variable) not in wanted and kind != "dot parameter":
            findings.error(f"func '{name}' has no {kind} '{variable}'", span, hint)


def required_params(kind: str, workflow: Workflow) -> dict[str, Collection[str]]:
    """Each submitter, or each versioner, with the dot params that must be given to it."""
    own = workflow.submitters if kind == "submitter" else workflow.versioners
    headers = {name: [variable.name.text for variable in block.header] for name, block in own.items()}
    needs = {name: [one for one in header if one not in _ENGINE_VARIABLES] for name, header in headers.items()}
    return {**_BUILT_IN[kind], **needs}


def _check_use(
    kind: str, name: str, span: Span, given: Collection[str], known: Mapping[str, Collection[str]], findings: Findings
) -> None:
    if name not in known:
        findings.error(f"there is no {kind} '{name}'", span, suggest(name, known))
    elif missing := [f".{param}" for param in known[name] if param not in given]:
        hint = f"Add to this header: :: {' '.join(f'{param}=VALUE' for param in missing)}"
        findings.error(f"{kind} '{name}' needs {abridged(missing)}", span, hint)


def _check_task(task: Task, workflow: Workflow, submitters: Mapping[str, Collection[str]], findings: Findings) -> None:
    if submitter := task.dot_params.get("submitter"):
        for value in walk(submitter):
            if isinstance(value, Constant) and not value.points:
                span = task.spans["submitter"] if value.text in submitters else value.span
                _check_use("submitter", value.text, span, task.dot_params, submitters, findings)
    directives = workflow.directives
    if directives.flat and (points := sorted(task.points - {BROKEN})):
        message = f"task '{task.name}' branches on {abridged(points)}, which a flat structure has no folders for"
        findings.error(message, task.span, "Remove ducttape_structure=flat.")
    if directives.undeclared_vars != "ignore" and task.body:
        report = findings.error if directives.undeclared_vars == "error" else findings.warn
        for name, span in _undeclared(task).items():
            hint = suggest(name, task.spans, listing=False) or "Declare it in the header."
            report(f"task '{task.name}' does not declare ${name}", span, hint)
    if directives.unused_vars != "ignore":
        report = findings.error if directives.unused_vars == "error" else findings.warn
        words = set(re.findall(r"\w+", task.body))
        for name, span in task.spans.items():
            if name not in words and name not in task.dot_params and task.outputs.get(name, "\0") not in task.body:
                report(f"task '{task.name}' does not use ${name}", span, "Remove it from the header.")


def _undeclared(task: Task) -> dict[str, Span]:
    """What the body expands but nothing sets. Names in upper case are taken to come from the environment."""
    assigned = set(re.findall(r"\w+", " ".join(map(" ".join, _ASSIGNMENT.findall(re.sub(r"\$\w+", "", task.body))))))
    return {
        name: span
        for name, span in expansions(task.body_span).items()
        if name not in task.spans and name not in assigned and name != name.upper()
    }
