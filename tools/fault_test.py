"""Kill engines and tasks at random moments, and check that no work is lost, repeated or taken half done.

    python tools/fault_test.py [--faults 500] [--seed 0]

Two engines at a time work through a graph, and are replaced when they die. When the graph is done it is checked, and
the next one begins. The seed fixes the kinds of fault and the pauses between them, but not how the machine interleaves.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

TAPEFLOW = str(Path(sys.executable).with_name("tapeflow"))
WIDTH = 24
ENGINES = 2

# A body holds a lock for its whole life, writes its output in two halves, and logs when it begins and ends.
WORKFLOW = f"""
global {{ n=(N: 1..{WIDTH}) }}
func work < parts > out :: label log {{
  exec 9>"$log.$TASK.$REALIZATION"
  flock --nonblock 9 || echo "twice $TASK/$REALIZATION $TAPEFLOW_ATTEMPT" >>"$log"
  echo "begin $TASK/$REALIZATION $TAPEFLOW_ATTEMPT" >>"$log"
  cat $parts >"$out"
  setsid sleep 0.1
  echo "$TASK $label" >>"$out"
  echo "end $TASK/$REALIZATION $TAPEFLOW_ATTEMPT" >>"$log"
}}
task First calls work < parts=/dev/null > out :: label=$n log=@
task Second calls work < parts=$out@First > out :: label=$n log=@ .resume=true
task Last calls work < parts=$out@Second[N:*] > out :: label=all log=@
plan all {{ reach Last }}
"""
FAULTS = ("kill an engine", "interrupt an engine", "kill a task", "kill one process of a task", "kill everything")


class Trial:
    """One graph, from an empty folder to its end."""

    def __init__(self, folder: Path, chance: random.Random) -> None:
        self.folder, self.chance = folder, chance
        self.log = folder / "log"
        self.engines: list[subprocess.Popen[bytes]] = []
        self.hurt: set[str] = set()  # the attempts that a fault has hit
        self.finished = False
        self.log.touch()
        (folder / "workflow.tape").write_text(WORKFLOW)

    def strike(self) -> str | None:
        """Wait a little and do harm. Gives what was done; None if there was nothing to hit."""
        fault, pause = self.chance.choice(FAULTS), self.chance.expovariate(1 / 0.15)
        patient, pick = self.chance.random() < 0.9, random.Random(self.chance.random()).choice
        logged = self.log.stat().st_size
        self._restart_engines()
        # Most faults are held back until work is going on, or on a slow machine they would all hit Python's start-up.
        while patient and self.log.stat().st_size == logged and self._restart_engines():
            time.sleep(0.01)
        time.sleep(pause)
        engines = [engine for engine in self.engines if engine.poll() is None]
        tasks = self._tasks() if fault != "kill an engine" else {}
        if fault in ("kill a task", "kill one process of a task"):
            if not tasks:
                return None
            token = pick(sorted(tasks))
            self._kill({token: tasks[token] if fault == "kill a task" else [pick(tasks[token])]})
        elif not engines:
            return None
        elif fault == "kill everything":
            for engine in engines:
                engine.kill()
            self._kill(tasks)
        else:
            pick(engines).send_signal(signal.SIGKILL if fault == "kill an engine" else signal.SIGTERM)
        return fault

    def finish(self) -> list[str]:
        """Let the graph run to its end. Gives what is wrong with it."""
        for engine in self.engines:
            engine.wait()
        problems = [] if self.finished or self._start_engine().wait() in (0, 1) else ["the last engine crashed"]
        # An engine that adopts a task which is then killed rightly reports a failure, so only the next must succeed.
        if self._start_engine().wait() != 0:
            problems.append("an undisturbed run failed")
        if "Traceback" in (said := (self.folder / "engines.log").read_text()):
            problems.append(said[said.index("Traceback") :][:2000])
        return problems + self._check_outputs() + self._check_log()

    def _start_engine(self) -> subprocess.Popen[bytes]:
        command = [TAPEFLOW, "run", "workflow.tape", "-O", "out", "-j", "2", "--set", f"log={self.log}"]
        with open(self.folder / "engines.log", "ab") as log:
            return subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _restart_engines(self) -> bool:
        self.finished |= any(engine.poll() == 0 for engine in self.engines)
        self.engines = [engine for engine in self.engines if engine.poll() is None]
        while not self.finished and len(self.engines) < ENGINES:
            self.engines.append(self._start_engine())
        return not self.finished

    def _tasks(self) -> dict[str, list[psutil.Process]]:
        """The processes of this trial's attempts, by token."""
        tasks: dict[str, list[psutil.Process]] = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(f"{self.folder}/out/"):
                    tasks.setdefault(process.environ().get("TAPEFLOW_ATTEMPT", ""), []).append(process)
        return tasks

    def _kill(self, tasks: dict[str, list[psutil.Process]]) -> None:
        self.hurt.update(tasks)
        for process in (process for processes in tasks.values() for process in processes):
            with suppress(psutil.Error):
                process.kill()

    def _check_outputs(self) -> list[str]:
        expected = "".join(f"First {n}\nSecond {n}\n" for n in range(1, WIDTH + 1)) + "Last all\n"
        last = self.folder / "out/Last/Baseline.baseline/out"
        return [] if last.exists() and last.read_text() == expected else ["a partial output was accepted"]

    def _check_log(self) -> list[str]:
        """A body that reached its end may run again only if its own attempt was killed or interrupted."""
        journals = (path.read_text() for path in self.folder.glob("out/.tapeflow/attempts/*/*/[0-9]*"))
        interrupted = "".join(text for text in journals if "\nstop " in text)
        problems, whole = [], set()
        for word, key, token in (line.split() for line in self.log.read_text().splitlines()):
            if word == "twice":
                problems.append(f"{key} ran twice at once")
            elif word == "begin" and key in whole:
                problems.append(f"{key} had finished, and ran again")
            elif word == "end" and token not in self.hurt and token not in interrupted:
                whole.add(key)
        return problems


def run(faults: int, seed: int) -> tuple[Counter[str], list[str]]:
    """The faults that were dealt, by kind, and the problems found."""
    chance, dealt, problems = random.Random(seed), Counter[str](), []
    while dealt.total() < faults and not problems:
        with tempfile.TemporaryDirectory(prefix="faults-") as folder:
            trial = Trial(Path(os.path.realpath(folder)), chance)
            while dealt.total() < faults and not trial.finished:
                dealt.update(filter(None, [trial.strike()]))
            problems = trial.finish()
    return dealt, problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dealt, problems = run(arguments.faults, arguments.seed)
    for fault, count in dealt.most_common():
        print(f"{count:5}  {fault}")
    print("\n".join(problems) or "No finished work was lost or repeated, and no partial output was accepted.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
