"""The arguments that every workflow command takes, and the way from them to a graph.

A command whose first parameter is a `Request` gets them all, and declares only its own flags:

    def command(request: Request, as_json: Json = False) -> None:
        graph, nodes = request.select()
"""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from msgspec import Struct

from tapeflow.cli.completion import complete_plan, complete_task
from tapeflow.workflow.expand import expand
from tapeflow.workflow.graph import Graph, Node, Workflow
from tapeflow.workflow.load import load_workflow
from tapeflow.workflow.patterns import select

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


class Request(Struct, frozen=True):
    """Which workflow the user means, and which of its realizations."""

    file: str
    patterns: list[str]
    configs: list[str]
    plans: list[str]
    output: str | None
    settings: list[str]

    def load(self) -> Workflow:
        workflow = load_workflow(self.file, self.configs, self.settings, self.output)
        for warning in workflow.warnings:
            print(warning.render("warning"), file=sys.stderr)
        return workflow

    def graph(self) -> Graph:
        """All that the chosen plans select, whatever the patterns say."""
        graph = expand(self.load(), self.plans)
        for warning in graph.warnings:
            print(warning.render("warning"), file=sys.stderr)
        return graph

    def select(self) -> tuple[Graph, list[Node]]:
        """The graph, and those of its nodes that match the patterns, dependencies first."""
        graph = self.graph()
        return graph, select(graph, self.patterns)


def _request(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The workflow.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATTERN]...", help="Task or Task/Realization, with wildcards.", autocompletion=complete_task
        ),
    ] = None,
    configs: Annotated[
        list[str] | None,
        typer.Option("--config", "-C", metavar="FILE", help="A file whose globals beat the workflow's. Repeatable."),
    ] = None,
    plans: Annotated[
        list[str] | None,
        typer.Option(
            "--plan", "-p", metavar="NAME", help="A plan; by default all. Repeatable.", autocompletion=complete_plan
        ),
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-O", metavar="DIR", help="The output folder.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A global that beats every file's. Repeatable."),
    ] = None,
) -> Request:
    return Request(file, patterns or [], configs or [], plans or [], output, settings or [])


def with_request(command: Callable[..., int | None]) -> Callable[..., None]:
    """The function that typer sees: the common arguments in place of a `Request`, and an exit status for a result."""
    own = list(inspect.signature(command, eval_str=True).parameters.values())
    common = dict(inspect.signature(_request).parameters) if own and own[0].annotation is Request else {}

    def call(**arguments: Any) -> None:
        request = [_request(**{name: arguments.pop(name) for name in common})] if common else []
        raise typer.Exit(command(*request, **arguments) or 0)

    parameters = [*common.values(), *own[bool(common) :]]
    call.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])  # type: ignore[attr-defined]
    call.__annotations__ = {one.name: one.annotation for one in parameters}
    call.__doc__ = command.__doc__
    return call
