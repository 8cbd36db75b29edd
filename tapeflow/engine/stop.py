"""Stopping attempts, whoever started them."""

import time

from tapeflow.errors import RunError
from tapeflow.state import attempt as journal
from tapeflow.state.attempt import Attempt, note
from tapeflow.state.claim import close_failure
from tapeflow.state.observe import observe
from tapeflow.state.process import ask_to_stop, is_within_reach, kill_attempt
from tapeflow.state.squeue import ask

_PAUSE = 0.2
_SLURM_PAUSE = 1.0


def is_local(attempt: Attempt) -> bool:
    """Whether its processes run on this host."""
    return not attempt.claim.cluster and is_within_reach(attempt.claim.launcher)


def request_stop(attempt: Attempt, verdict: str) -> None:
    """Tell a local attempt to stop, once. The note comes first, so that no exit status can pass for a success."""
    if attempt.stop:
        return
    try:
        note(attempt, f"stop {time.time():.3f} {verdict}")
    except OSError:  # its folder is gone or its disk has failed, so it has nowhere to save
        kill_attempt(attempt.claim.token)
    else:
        ask_to_stop(attempt.claim.token, attempt.claim.launcher)


def enforce_grace(attempt: Attempt) -> None:
    """Kill a local attempt that has had its time to stop."""
    if attempt.stop and time.time() >= attempt.stopped + attempt.claim.grace:
        kill_attempt(attempt.claim.token)


def cancel(attempts: list[Attempt]) -> set[str]:
    """End the attempts that are within reach, and wait until they are gone. Gives the paths of their journals."""
    ended: set[str] = set()
    cancelled_jobs: set[str] = set()
    while True:
        sightings = observe(attempts)
        for sighting in sightings:
            if sighting.phase == "ended":
                ended.add(sighting.attempt.path)
                if sighting.verdict != journal.DONE:
                    close_failure(sighting)
        if not (attempts := [seen.attempt for seen in sightings if seen.phase != "ended" and seen.within_reach]):
            return ended
        for attempt in filter(is_local, attempts):
            request_stop(attempt, journal.CANCELLED)
            enforce_grace(attempt)
        if jobs := {attempt.job for attempt in attempts if attempt.job} - cancelled_jobs:
            if ask("scancel", "--quiet", *sorted(jobs)) is None:
                raise RunError("Slurm did not cancel the jobs", hint=f"Try: scancel {' '.join(sorted(jobs))}")
            cancelled_jobs |= jobs
        time.sleep(_SLURM_PAUSE if cancelled_jobs else _PAUSE)
