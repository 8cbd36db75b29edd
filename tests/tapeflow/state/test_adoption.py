"""Output folders that ducttape wrote."""

import os
import subprocess
import sys

import pytest

from tests.support.results import output, ran, reasons, snapshot, states
from tests.support.workflows import Project

WORKFLOW = """
    task Data > out :: v=(V: a b) { echo $v > $out }
    task Train < in=$out@Data[V:*] > out { cat $in > $out }
"""


def as_ducttape_left_it(project, key, content, script):
    files = {
        "out": content,
        "ducttape_exit_code.txt": "0\n",
        "ducttape_stdout.txt": "",
        "ducttape_stderr.txt": "",
        "ducttape_task.sh": f'# archival\nexport out="/old/{key}/out"\n{script}\n',
    }
    for name, text in files.items():
        project.write(f"out/{key}/{name}", text)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, WORKFLOW)
    as_ducttape_left_it(project, "Data/Baseline.baseline", "a\n", 'export v="a"\n echo $v > $out ')
    as_ducttape_left_it(project, "Data/V.b", "b\n", 'export v="b"\n echo $v > $out ')
    as_ducttape_left_it(project, "Train/Baseline.baseline", "b\na\n", " cat $in > $out ")
    (project.out / "Data/V.a").symlink_to("Baseline.baseline")
    return project


def test_looking_changes_nothing(project):
    before = snapshot(project.out)
    assert set(states(project).values()) == {"done"}
    for command in ("why",), ("show",), ("run", "--dry-run"), ("invalidate",):
        assert "warning" not in project(*command).err
    assert snapshot(project.out) == before


def test_finished_tasks_are_not_rerun_and_are_tracked_from_then_on(project):
    assert ran(project) == set()
    assert "adopted from ducttape" in project("show", "Train").out
    project.edit("echo $v", "echo  $v")
    assert ran(project) == {"Data", "Data/V.b"}
    project.edit("echo  $v", "echo $v $v")
    assert ran(project) == {"Data", "Data/V.b", "Train"}


@pytest.mark.parametrize(
    ("name", "content", "state"),
    [
        ("ducttape_exit_code.txt", "1\n", "failed"),
        ("ducttape_exit_code.txt", None, "failed"),
        ("ducttape_stderr.txt", None, "failed"),
        ("out", None, "stale"),
        ("ducttape.INVALIDATED", "", "stale"),
    ],
)
def test_what_ducttape_would_rerun_is_rerun_but_kept(project, name, content, state):
    project.write("out/Data/V.b/checkpoint", "precious")
    path = output(project, "Data/V.b", name)
    path.unlink() if content is None else path.write_text(content)
    assert states(project)["Data/V.b"] == state
    assert "Data/V.b" in ran(project)
    assert [path.read_text() for path in project.out.glob(".attic/Data/V.b/*/checkpoint")] == ["precious"]
    assert set(states(project).values()) == {"done"}


def test_a_consumer_that_is_first_seen_after_its_input_was_remade_is_stale(project):
    ran(project, "Data")
    project.edit("echo $v", "echo $v $v")
    ran(project, "Data")
    assert "not recorded" in reasons(project, "Train")[0]
    assert ran(project) == {"Train"}


def test_a_difference_from_ducttapes_script_is_kept_and_told(project):
    project.edit("V: a b", "V: a b=other")
    project.edit("cat $in", "sort $in")
    result = project("run")
    assert result.status == 0 and "v=b, not other" in result.err and "another body" in result.err
    assert output(project, "Data/V.b").read_text() == "b\n"
    assert "v=b, not other" in project("why", "Data/V.b").out


def test_a_baseline_that_changed_under_ducttape_is_seen(project):
    project.edit("V: a b", "V: c a b")
    assert reasons(project, "Data") == ["the baseline of V changed: a -> c"]
    assert ran(project) == {"Data", "Data/V.a", "Train"}
    assert output(project, "Train").read_text() == "c\na\nb\n"


def test_the_latest_of_numbered_runs_is_adopted(tmp_path):
    project = Project(tmp_path, "global { ducttape_versioned_tasks=true }\ntask T > out { echo new > $out }")
    for number in 2, 10:
        as_ducttape_left_it(project, f"T/Baseline.baseline/{number}", "old\n", " echo new > $out ")
    assert ran(project) == set()
    assert "Baseline.baseline/10/out" in project("env").out
    project("purge", "-y")
    assert states(project) == {"T": "pending"}


def test_unlock_removes_ducttapes_locks(project):
    lock = project.write("out/Data/V.b.LOCK", "host:123")
    assert project("unlock").status == 2 and lock.exists()
    assert project("unlock", "-y").status == 0 and not lock.exists()


def test_work_that_a_living_ducttape_has_in_hand_is_left_alone(project):
    output(project, "Data/V.b", "ducttape_exit_code.txt").unlink()
    lock = project.write("out/Data/V.b.LOCK", "")
    # Java's FileChannel.lock is this lock.
    holder = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as held:
        held.stdout.readline()
        assert states(project)["Data/V.b"] == "running"
        assert ran(project, status=1) == set()
        assert project("purge", "-y").status == 2
        assert project("unlock", "-y").status == 0 and lock.exists()
        assert output(project, "Data/V.b").exists()
        held.communicate(b"\n")
    assert "Data/V.b" in ran(project)


def test_a_consumer_that_ducttape_left_stale_is_told(project):
    os.utime(output(project, "Train", "ducttape_exit_code.txt"), (1, 1))
    assert "finished it before Data/Baseline.baseline" in project("status").err


def test_another_input_file_is_told(tmp_path):
    project = Project(tmp_path, "task T < in=new.txt > out { cp $in $out }")
    project.write("new.txt", "")
    for name, told in ("old.txt", True), ("new.txt", False):
        as_ducttape_left_it(project, "T/Baseline.baseline", "", f'export in="/old/{name}"\n cp $in $out ')
        assert ("ducttape ran it with in=" in project("status").err) == told
