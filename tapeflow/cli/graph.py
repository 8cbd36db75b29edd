"""`tapeflow graph`"""

import sys
from enum import StrEnum, auto
from typing import Annotated

from tapeflow.cli.arguments import Option
from tapeflow.cli.options import Request
from tapeflow.report.graph import boxes_by_realization, boxes_by_task, dot_lines, mermaid_lines
from tapeflow.state.store import Store


class Unit(StrEnum):
    TASK = auto()
    REALIZATION = auto()


class Format(StrEnum):
    DOT = auto()
    MERMAID = auto()


def command(
    request: Request,
    unit: Annotated[Unit, Option("--by", help="What a box stands for.")] = Unit.TASK,
    language: Annotated[Format, Option("--format", help="Graphviz's DOT, or Mermaid.")] = Format.DOT,
) -> None:
    """Print the graph of the matches and all that they depend on, coloured by state."""
    graph, matches = request.select()
    nodes = graph.with_ancestors(matches)
    states = {key: assessment.state for key, assessment in Store(graph).assess(nodes).items()}
    boxes = (boxes_by_task if unit is Unit.TASK else boxes_by_realization)(nodes, states)
    lines = (dot_lines if language is Format.DOT else mermaid_lines)(boxes)
    sys.stdout.writelines(f"{line}\n" for line in lines)
