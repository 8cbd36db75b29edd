"""ducttape's submitters: bash that runs in place of a task's body, and blocks until the body has run somewhere.

`shell`, `cuda_shell` and `slurm` have no action, since the engine runs such bodies itself.
"""

from tapeflow.workflow.graph import Workflow

# The job leaves its exit status in a file, since qstat soon forgets it and each scheduler spells it differently.
_WRITE_JOB = """
rm -f ducttape_job_exit_code.txt
{
  echo '#!/bin/bash'
  printf 'cd %q || exit\\n' "$PWD"
  printf 'export PATH=%q\\n' "$PATH"
  echo 'bash ducttape_task.sh >ducttape_job_stdout.txt 2>ducttape_job_stderr.txt </dev/null'
  echo 'echo $? >.exit_code && mv .exit_code ducttape_job_exit_code.txt'
} >ducttape_job.sh
unset COMMANDS TASK_VARIABLES # qsub -V garbles values of several lines
"""
_AWAIT_JOB = """
trap 'qdel "$job"; exit 143' TERM
misses=0
until [[ -e ducttape_job_exit_code.txt ]]; do
  # One failed query may be a busy server, and a new file may take a minute to show.
  if is_alive; then misses=0; elif ((++misses > 20)); then echo "job $job ended without an exit status" >&2; exit 1; fi
  sleep $((SECONDS < 10 ? 1 : 5)) || true
done
cat ducttape_job_stdout.txt
cat ducttape_job_stderr.txt >&2
exit "$(<ducttape_job_exit_code.txt)"
"""
_SGE = """
job=$(qsub -terse -V -S /bin/bash -N "$TASK" -j y -o "$PWD/ducttape_job_out.txt" \\
  -q "$q" -l "h_vmem=$vmem,h_rt=$walltime" ducttape_job.sh)
is_alive() { qstat -j "$job" &>/dev/null; }
"""
_PBS = """
job=$(qsub -V -S /bin/bash -N "${TASK:0:15}" -j oe -o "$PWD/ducttape_job_out.txt" ${q:+-q "$q"} \\
  -l "nodes=1:ppn=${cpus:-1},vmem=$vmem,walltime=$walltime" ducttape_job.sh)
is_alive() { [[ $(qstat -f "$job" 2>/dev/null) =~ job_state\\ =\\ [^CF] ]]; }
"""

_ACTIONS = {"sge": _WRITE_JOB + _SGE + _AWAIT_JOB, **dict.fromkeys(("torque", "pbs"), _WRITE_JOB + _PBS + _AWAIT_JOB)}


def action_of(workflow: Workflow, submitter: str) -> str | None:
    """The bash to run in place of the body, if there is any."""
    own = workflow.submitters.get(submitter)
    return own.actions["run"].body.text if own else _ACTIONS.get(submitter)
