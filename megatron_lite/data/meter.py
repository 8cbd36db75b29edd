"""Progress through a corpus, on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_lite.data.corpus import Corpus

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_FRAMES = 0.2


@contextmanager
def meter(corpus: Corpus) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. No thread draws the bar, since workers are forked while it shows."""
    if not sys.stderr.isatty():
        yield _every(_SECONDS_BETWEEN_LINES, lambda: _print_line(corpus))
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("0 records", total=1)
        yield _every(
            _SECONDS_BETWEEN_FRAMES,
            lambda: bar.update(
                task, completed=corpus.share_done(), description=f"{corpus.read:,} records", refresh=True
            ),
        )


def _print_line(corpus: Corpus) -> None:
    print(f"{corpus.share_done():.0%} read, {corpus.read:,} records", file=sys.stderr, flush=True)


def _every(seconds: float, show: Callable[[], None]) -> Callable[[], None]:
    due = time.monotonic() + seconds

    def tick() -> None:
        nonlocal due
        if time.monotonic() >= due:
            show()
            due = time.monotonic() + seconds

    return tick
