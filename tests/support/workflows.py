"""A workflow in a temporary folder, and the command line run on it."""

import contextlib
import io
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tapeflow.cli.main import main
from tapeflow.workflow.expand import expand
from tapeflow.workflow.graph import Graph
from tapeflow.workflow.load import load_workflow

TAPEFLOW = str(Path(sys.executable).with_name("tapeflow"))


@dataclass
class Result:
    status: int
    out: str
    err: str


def tapeflow(*arguments, cwd: Path) -> Result:
    """Run the command line in this process, with no terminal."""
    out, err, stdin = io.StringIO(), io.StringIO(), sys.stdin
    sys.stdin = io.StringIO()
    try:
        with contextlib.chdir(cwd), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return Result(int(stop.code or 0), out.getvalue(), err.getvalue())
    finally:
        sys.stdin = stdin
    raise AssertionError("the command line always exits")


class Project:
    """`workflow.tape` in a folder, with `out` as its output folder."""

    def __init__(self, folder: Path, text: str):
        self.folder = folder
        self.out = folder / "out"
        self.file = self.write("workflow.tape", text)

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, old: str, new: str) -> None:
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def __call__(self, command: str, *arguments) -> Result:
        """`project("run", "-y")` runs `tapeflow run workflow.tape -O out -y` in this process."""
        return tapeflow(command, "workflow.tape", "-O", "out", *arguments, cwd=self.folder)

    def start(self, command: str, *arguments, **options) -> subprocess.Popen:
        """The same as a process of its own. Options go to Popen."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        line = [TAPEFLOW, command, "workflow.tape", "-O", "out", *map(str, arguments)]
        return subprocess.Popen(line, cwd=self.folder, **(pipes | options))

    def graph(self, *plans: str, configs=(), settings=()) -> Graph:
        configs = [str(self.folder / config) for config in configs]
        return expand(load_workflow(str(self.file), configs, settings, str(self.out)), plans)
