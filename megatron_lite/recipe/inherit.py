"""Where a child run begins, given how far its parent had come."""

from megatron_lite.progress import Progress
from megatron_lite.recipe.spec import Parent


def inherited_progress(parent: Parent, reached: Progress) -> Progress:
    count, clock, cursors = (reached if parent.keeps(part) else Progress() for part in ("step", "clock", "cursors"))
    return Progress(
        step=count.step,
        samples=count.samples,
        tokens=count.tokens,
        clock=clock.clock,
        skipped=clock.skipped,
        train=cursors.train,
        validation=cursors.validation,
    )
