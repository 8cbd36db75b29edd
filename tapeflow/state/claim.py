"""Winning the sole right to run a realization.

To claim is to create the next journal, by a hard link, which is atomic on local disks, NFS and Lustre alike. Journals
are superseded and never deleted, so of all the engines that saw attempt N end, exactly one creates N + 1.
"""

import os

import msgspec

from tapeflow.state.attempt import Attempt, Claim, attempts_folder


def next_journal(root: str, key: str, previous: Attempt | None) -> str:
    """The path of the attempt that would follow `previous`."""
    return f"{attempts_folder(root, key)}/{previous.number + 1 if previous else 1}"


def is_superseded(attempt: Attempt) -> bool:
    return os.path.exists(f"{os.path.dirname(attempt.path)}/{attempt.number + 1}")


def try_claim(path: str, claim: Claim) -> Attempt | None:
    """Create the journal at `path`. None if another engine was first. The attempt before it must be closed."""
    folder, _, number = path.rpartition("/")
    draft = f"{folder}/.{claim.token}"
    if number == "1":
        os.makedirs(folder, exist_ok=True)
    try:
        with open(draft, "wb") as file:
            file.write(msgspec.json.encode(claim) + b"\n")
        os.link(draft, path)
    except FileExistsError:
        # NFS may send a request twice, and then reports that the link which it has just made exists.
        if os.stat(draft).st_nlink < 2:
            return None
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
    return Attempt(path, int(number), claim)
