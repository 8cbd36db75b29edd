"""Naming a process so that anybody on its host can later tell whether it still lives."""

import functools
import os

import msgspec


class Process(msgspec.Struct, frozen=True, gc=False):
    host: str
    namespace: str  # containers may share a host name, yet cannot see each other's processes
    boot: str
    pid: int
    birth: str  # tells the process from a later one with the same id


def identify(pid: int) -> Process:
    """The living process of this host that has the id."""
    return Process(*_this_host(), pid, _birth(pid))


def is_within_reach(process: Process) -> bool:
    """Whether the process ran where we could see it."""
    host, namespace, boot = _this_host()
    return process.host == host and (process.namespace == namespace or process.boot != boot)


def is_dead(process: Process) -> bool:
    """True only when that is certain: a process on another host is never known to be dead."""
    return is_within_reach(process) and (process.boot != _this_host()[2] or _birth(process.pid) != process.birth)


@functools.cache
def _this_host() -> tuple[str, str, str]:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return os.uname().nodename, os.readlink("/proc/self/ns/pid"), boot.read().strip()
    except OSError:
        return os.uname().nodename, "", ""


@functools.cache
def _has_proc() -> bool:
    return os.path.exists("/proc/self/stat")


def _birth(pid: int) -> str:
    """When the process began, or "" if it has ended."""
    if not _has_proc():
        return _birth_without_proc(pid)
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            fields = stat.read(4096).rpartition(b") ")[2].split(maxsplit=20)
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if fields[0] in b"ZX" else fields[19].decode()


def _birth_without_proc(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.NoSuchProcess:
        return ""
