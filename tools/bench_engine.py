"""Time tapeflow beside Snakemake on the same graphs, as the CPU seconds of each whole process tree.

    python tools/bench_engine.py [dry-run scale sparse trivial no-op listing] [--snakemake PROGRAM]

Snakemake is run with --quiet, which spares it the printing that tapeflow still does.
"""

import argparse
import ctypes
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

TAPEFLOW = str(Path(sys.executable).with_name("tapeflow"))
PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def cost_of(command: Sequence[str], folder: Path) -> Cost:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        seconds = megabytes = 0.0
        while True:
            try:
                pid, status, usage = os.wait4(-1, 0)
            except ChildProcessError:
                break
            seconds += usage.ru_utime + usage.ru_stime
            megabytes = max(megabytes, usage.ru_maxrss * 1024 / 1e6)
            if pid == process.pid:
                process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode()[-2000:]}")
    return Cost(seconds, megabytes)


def sides(size: int) -> tuple[int, int]:
    rows = next(rows for rows in range(math.isqrt(size), 0, -1) if size % rows == 0)
    return rows, size // rows


def grid(size: int) -> tuple[str, str]:
    """One task over two branch points, as a workflow and as a Snakefile."""
    rows, columns = sides(size)
    workflow = f"""
task Cell > out :: a=(A: 1..{rows}) b=(B: 1..{columns}) {{ echo $a $b > $out }}
plan all {{ reach Cell via (A: *) * (B: *) }}
"""
    snakefile = f"""
rule all:
    input: expand("cell/{{a}}_{{b}}/out", a=range({rows}), b=range({columns}))
rule cell:
    output: "cell/{{a}}_{{b}}/out"
    shell: "echo {{wildcards.a}} {{wildcards.b}} > {{output}}"
"""
    return workflow, snakefile


def glob(size: int) -> tuple[str, str]:
    """One task over one branch point, and another that gathers it."""
    workflow = f"""
task Part > out :: n=(N: 1..{size}) {{ echo $n > $out }}
task Merge < parts=$out@Part[N:*] > out {{ cat $parts > $out }}
plan all {{ reach Merge }}
"""
    snakefile = f"""
rule merge:
    input: expand("part/{{n}}/out", n=range({size}))
    output: "merged"
    shell: "cat {{input}} > {{output}}"
rule part:
    output: "part/{{n}}/out"
    shell: "echo {{wildcards.n}} > {{output}}"
"""
    return workflow, snakefile


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch

    def folder(self, workflow: str, snakefile: str = "") -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "workflow.tape").write_text(workflow)
        (folder / "Snakefile").write_text(snakefile)
        return folder

    def median(self, command: Sequence[str], folder: Callable[[], Path]) -> Cost:
        costs = [cost_of(command, folder()) for _ in range(self.options.repeats)]
        return Cost(*(statistics.median(column) for column in zip(*costs, strict=True)))

    def ours(self, files: tuple[str, str], *flags: str) -> Cost:
        return self.median([TAPEFLOW, "run", "workflow.tape", "-O", "out", *flags], lambda: self.folder(*files))

    def compare(self, label: str, ours: Cost, files: tuple[str, str], *flags: str) -> None:
        command = [self.options.snakemake, *flags, "--cores", "2", "--quiet", "all"]
        theirs = self.median(command, lambda: self.folder(*files))
        print(f"{label}: tapeflow {ours}; Snakemake {theirs}; {theirs.seconds / ours.seconds:.1f} times faster")

    def dry_run(self) -> None:
        for shape in (grid, glob):
            files = shape(self.options.size)
            label = f"dry run, {shape.__name__} of {self.options.size:,}"
            self.compare(label, self.ours(files, "--dry-run"), files, "--dry-run")

    def scale(self) -> None:
        for shape in (grid, glob):
            small, large = (self.ours(shape(size), "--dry-run") for size in (self.options.size, self.options.large))
            growth = f"{large.seconds / small.seconds:.1f} times the cost of {self.options.size:,}"
            print(f"dry run, {shape.__name__} of {self.options.large:,}: {large}; {growth}")

    def sparse(self) -> None:
        for points in (1, 30):
            params = " ".join(f"p{index}=(P{index}: 1..1000)" for index in range(points))
            workflow = f"task T :: {params} {{}}\nplan few {{ reach T via (P0: 1..10) }}"
            print(f"dry run, 10 of 1e{3 * points} realizations: {self.ours((workflow, ''), '--dry-run')}")

    def trivial(self) -> None:
        files, label = grid(self.options.tasks), f"run of {self.options.tasks} trivial tasks"
        ours = self.ours(files, "-j", "2")
        self.compare(label, ours, files)
        self.compare(f"{label}, greedy scheduler", ours, files, "--scheduler", "greedy")

    def no_op(self) -> None:
        """The outputs are written here and marked done, which leaves the records of a run without its bash."""
        folder = self.options.keep or self.scratch / "finished"
        folder.mkdir(parents=True, exist_ok=True)
        where = [f"grid-{self.options.large}.tape", "-O", f"out-{self.options.large}"]
        (folder / where[0]).write_text(grid(self.options.large)[0])
        if not (out := folder / where[2]).exists():
            for key in subprocess.check_output([TAPEFLOW, "list", *where], cwd=folder, text=True).split():
                (out / key).mkdir(parents=True)
                (out / key / "out").write_text(key)
            cost_of([TAPEFLOW, "mark-done", *where, "*", "-y"], folder)
        cost = self.median([TAPEFLOW, "run", *where], lambda: folder)
        print(f"run with all {self.options.large:,} done: {cost}")

    def listing(self) -> None:
        if not self.options.listing:
            return
        workflow, config, recorded = (Path(path).resolve() for path in self.options.listing)
        rows = []
        for plan, known in json.loads(recorded.read_text())["plans"].items():
            cost = self.median([TAPEFLOW, "list", str(workflow), "-C", str(config), "-p", plan], lambda: self.scratch)
            rows.append((known["ducttape_cpu_seconds"] / cost.seconds, cost.seconds))
        ratios, seconds = zip(*rows, strict=True)
        speed = f"{min(ratios):.0f} to {max(ratios):.0f} times faster than ducttape's recorded times"
        print(f"list, {len(rows)} plans of {workflow.name}: {min(seconds):.2f} to {max(seconds):.2f} s; {speed}")


def main() -> None:
    parts = ["dry-run", "scale", "sparse", "trivial", "no-op", "listing"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART", help=f"any of: {' '.join(parts)}")
    parser.add_argument("--snakemake", default="snakemake", help="the peer, which may lie in another environment")
    parser.add_argument("--size", type=int, default=10_000, help="realizations in the dry runs")
    parser.add_argument("--large", type=int, default=100_000, help="realizations for scale and no-op")
    parser.add_argument("--tasks", type=int, default=200, help="tasks that really run")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which no-op keeps its results, which take minutes to make"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many is shown")
    parser.add_argument(
        "--listing", nargs=3, metavar=("WORKFLOW", "CONFIG", "JSON"), help="plans with ducttape's times"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if {"dry-run", "trivial"} & set(options.parts) and not shutil.which(options.snakemake):
        parser.error("Snakemake is missing: pip install snakemake, or name it with --snakemake")

    # Orphans are handed to this process, so that work which an engine detaches is counted too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            getattr(Bench(options, Path(scratch)), part.replace("-", "_"))()


if __name__ == "__main__":
    main()
