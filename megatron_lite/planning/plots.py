"""A figure that is saved to a file, with no display needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_lite.errors import UserError
from megatron_lite.files import atomic_file

_FORMATS = ("png", "svg", "pdf")


@contextmanager
def figure_at(path: Path, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    kind = path.suffix[1:].lower()
    if kind not in _FORMATS:
        raise UserError(f"--plot {path}: end the name in one of .{', .'.join(_FORMATS)}.")
    # Users' names are text, even with a dollar sign in them.
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=(9, height), layout="constrained")
        yield figure
        with atomic_file(path) as partial:
            figure.savefig(partial, format=kind, dpi=110)
