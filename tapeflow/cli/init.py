"""`tapeflow init`: start from one of the bundled workflows."""

import shutil
from pathlib import Path
from typing import Annotated

from tapeflow.cli.arguments import Argument
from tapeflow.errors import TapeflowError, abridged, printable, suggest


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the copy goes.")],
    name: Annotated[str, Argument(help="workflow, tootsie, ladder, stage2 or microanneal.")] = "workflow",
) -> None:
    """Copy a bundled workflow, and the files it needs, into DIR."""
    bundled = _bundled_folder()
    name = name.removesuffix(".tape")
    known = [path.stem for path in bundled.glob("*.tape")]
    if name not in known:
        raise TapeflowError(f"there is no bundled workflow '{name}'", hint=suggest(name, known))
    sources = [bundled / f"{name}.tape", *(bundled / name).rglob("*.*"), *(bundled / "common").glob("*.*")]
    copies = {folder / source.relative_to(bundled): source for source in sources}
    changed = [
        str(copy) for copy, source in copies.items() if copy.exists() and copy.read_bytes() != source.read_bytes()
    ]
    if changed:
        raise TapeflowError(
            f"init would overwrite {abridged(changed)}",
            hint="Nothing was copied. Move them away, or name another folder.",
        )
    for copy, source in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    print(printable(f"Wrote {folder / name}.tape. Its first lines say how to run it."))


def _bundled_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the workflows inside the package; a checkout holds them beside it.
    return package / "workflows" if (package / "workflows").is_dir() else package.parent / "workflows"
