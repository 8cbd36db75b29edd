"""`megatron-lite inspect`: what a checkpoint holds, where it came from, and whether it is sound."""

from typing import Annotated

import typer

from megatron_lite.cli.model_options import Model, Step


def command(
    model: Model,
    step: Step = None,
    checksums: Annotated[bool, typer.Option(help="Read every byte and check it.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the stored recipe.")] = False,
) -> None:
    """Print a checkpoint's model, layout, progress and lineage, and verify its checksums."""
    import msgspec

    from megatron_lite.checkpoint.inspection import inspect_checkpoint, report_text
    from megatron_lite.checkpoint.integrity import with_offer
    from megatron_lite.checkpoint.manifest import DamagedCheckpoint
    from megatron_lite.errors import RunError

    try:
        report = inspect_checkpoint(model, step, checksums)
    except DamagedCheckpoint as error:
        raise RunError(str(error)) from None
    print(msgspec.json.format(msgspec.json.encode(report, enc_hook=str)).decode() if as_json else report_text(report))
    if report.damage:
        raise RunError(str(with_offer("\n".join(report.damage), report.path.parent, report.path)))
