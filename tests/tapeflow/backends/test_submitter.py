import os

import pytest

# Stand-ins for a scheduler that no package offers. The job runs at once, elsewhere, with an empty environment.
QSUB = """#!/bin/bash
say qsub "$*"
script=$PWD/${*: -1}
(cd / && env -i bash "$script")
echo 42
"""


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (".submitter=sge .q=long", "-q long -l h_vmem=4g,h_rt=1:00:00"),
        (".submitter=torque .q=long", "-q long -l nodes=1:ppn=1,vmem=4g,walltime=1:00:00"),
        (".submitter=pbs .cpus=512", "-l nodes=1:ppn=512,vmem=4g,walltime=1:00:00"),
    ],
)
def test_the_qsub_submitters(live, monkeypatch, header, expected):
    project = live(f"""
        task T > out :: code=(Code: 0 7) {header} .vmem=4g .walltime="1:00:00" {{
          echo $TASK > $out; echo spoken >&2; exit $code
        }}""")
    project.write("bin/qsub", QSUB).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    result = project("run")
    assert expected in project.log()[0] and "warning" not in result.err
    assert project.states() == {"T": "done", "T/Code.7": "failed"} and "exit status 7" in result.err
    assert (project.read("T"), project.read("T", "ducttape_stderr.txt")) == ("T\n", "spoken\n")


def test_a_users_submitter_hides_the_built_in_one_and_gives_the_exit_status(live):
    project = live("""
        submitter slurm :: COMMANDS { action run { say before; eval "$COMMANDS"; exit 5 } }
        task T :: .submitter=slurm { say body }""")
    assert "exit status 5" in project("run").err
    assert project.log() == ["before", "body"]


def test_cuda_shell_gives_the_worker_number(live):
    project = live("""
        task T :: n=(N: 1 2) .submitter=cuda_shell {
          say $CUDA_VISIBLE_DEVICES; until (( $(wc -l < ../../../log) == 2 )); do sleep 0.02; done
        }""")
    assert project("run", "-j", "2", "--gpus", "0").status == 0
    assert sorted(project.log()) == ["0", "1"]


@pytest.mark.parametrize(("name", "message"), [("slrum", "Did you mean 'slurm'"), ("sge", "needs .vmem")])
def test_a_submitter_for_the_whole_run_is_checked(live, name, message):
    result = live("task T {}")("run", "--submitter", name)
    assert result.status == 2 and message in result.err


def test_slurm_without_slurm(live, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    result = live("task T :: .submitter=slurm {}")("run")
    assert result.status == 2 and "no sbatch" in result.err


def test_only_slurm_tasks_can_be_detached(live):
    result = live("task T {}")("run", "--detach")
    assert result.status == 2 and "--submitter slurm" in result.err
