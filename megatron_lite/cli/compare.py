"""`megatron-lite compare`: candidates against a control."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    results: Annotated[
        list[str],
        typer.Argument(metavar="NAME=FILE...", help="Files from `eval --to`. A NAME given again is a repeat."),
    ],
    control: Annotated[str | None, typer.Option(help="The NAME to compare with.  [default: the first]")] = None,
    confidence: Annotated[float, typer.Option(min=0.5, max=0.9999, help="Of the intervals.")] = 0.95,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Tabulate evaluated models against a control, with confidence intervals."""
    import msgspec

    from megatron_lite.cli.named import paths_by_name
    from megatron_lite.errors import UserError, suggest
    from megatron_lite.evaluate.compare import Comparison, compare
    from megatron_lite.evaluate.results import read_results
    from megatron_lite.tables import format_table

    arms = {name: [read_results(Path(path)) for path in paths] for name, paths in paths_by_name(results).items()}
    control = control or next(iter(arms))
    if control not in arms:
        raise UserError(f"--control: no results are named '{control}'. {suggest(control, arms)}")
    if len(arms) < 2:
        raise UserError(f"all results are named '{control}'. Name them apart, like control=a.json candidate=b.json.")
    rows = compare(arms, control, confidence)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(rows)).decode())
        return

    def cells(row: Comparison) -> list[object]:
        gap = "" if row.difference is None else f"{row.difference:+.4f}"
        margin = "" if row.margin is None else f" +/- {row.margin:.4f}"
        return [row.set, row.metric, row.arm, row.runs, f"{row.value:.4f}", gap + margin, row.verdict]

    header = ["set", "metric", "model", "runs", "value", f"difference ({confidence * 100:g}%)", "verdict"]
    print(format_table(header, map(cells, rows)))
    if all(len(runs) == 1 for runs in arms.values()):
        print("With one run each, the intervals leave out the variation from run to run.")
