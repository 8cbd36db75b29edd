"""The command line that submits an attempt to Slurm."""

import math
import shutil
from collections.abc import Iterable, Sequence

from tapeflow.backends.demand import Demand
from tapeflow.backends.launcher import script_path
from tapeflow.errors import TapeflowError
from tapeflow.state.squeue import cluster_name, job_name


def require_slurm() -> str:
    """The name of the cluster, which must answer."""
    if not shutil.which("sbatch"):
        hint = "Run this on the cluster's login node, or on this machine alone with --submitter shell."
        raise TapeflowError("some tasks are to run under Slurm, but there is no sbatch on the PATH", hint=hint)
    if not (name := cluster_name()):
        raise TapeflowError("Slurm does not answer", hint="`scontrol show config` must work here.")
    return name


def sbatch_arguments(
    key: str, token: str, journal: str, folder: str, outputs: Iterable[str], demand: Demand, after: Sequence[str]
) -> list[str]:
    """`after` holds dependencies in Slurm's notation."""
    # Later flags win: the user's may refine the resources, but not what the engine relies on.
    return [
        *_resource_flags(demand),
        "--export=ALL",
        *demand.sbatch_flags,
        *_restart_flags(demand),
        *([f"--dependency={','.join(after)}", "--kill-on-invalid-dep=yes"] if after else []),
        f"--job-name={job_name(key, token)}",
        f"--chdir={folder}",
        f"--output={journal.replace('%', '%%')}.log",
        "--open-mode=truncate",
        script_path("job.sh"),
        *(journal, token, str(int(demand.resume)), str(_stop_after(demand)), str(math.ceil(demand.grace)), *outputs),
    ]


def _resource_flags(demand: Demand) -> list[str]:
    # An explicit GPU type in .gres says more than .gpus does.
    gpus = f"gpu:{demand.gpus}" if demand.gpus and "gpu" not in demand.gres else ""
    values = {
        "nodes": demand.nodes or 1,
        "ntasks-per-node": 1,
        "cpus-per-task": demand.cpus,
        "mem": None if demand.memory is None else f"{math.ceil(demand.memory / 2**20)}M",
        "gres": ",".join(filter(None, (gpus, demand.gres))),
        "time": math.ceil(demand.time / 60),
    }
    return [f"--{name}={value}" for name, value in values.items() if value]


def _restart_flags(demand: Demand) -> list[str]:
    if not demand.resume:
        return ["--no-requeue"]  # it would start again among its own partial outputs
    # Slurm's signal may come a minute early, so it serves only where the limit is the partition's and unknown here.
    return ["--requeue", *([] if demand.time else [f"--signal=B:USR1@{min(math.ceil(demand.grace), 65535)}"])]


def _stop_after(demand: Demand) -> int:
    """Seconds until the task is told to stop. One that resumes needs its grace before Slurm's limit."""
    if not demand.resume or not demand.time:
        return math.ceil(demand.time)
    limit = 60 * math.ceil(demand.time / 60)
    return max(1, math.floor(min(demand.time, limit - min(demand.grace, limit / 2))))
