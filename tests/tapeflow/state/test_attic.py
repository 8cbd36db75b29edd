"""Nothing is deleted but by gc or purge, and never through a link."""

import errno
import os

import pytest

from tapeflow.files import remove
from tapeflow.state import attic
from tests.support.results import output, ran, snapshot, states
from tests.support.workflows import Project

TRAIN = "task Train > out :: lr=1 { echo $lr > $out }"
LINKED = """
    task Train > out :: lr=1 { ln -s ../../../external $out; mkdir sub; ln -s ../../../../external sub/link }
"""


def kept(project, name="out"):
    return [path.read_text() for path in sorted(project.out.glob(f".attic/*/*/*/{name}"))]


def test_replaced_results_are_kept_and_can_be_moved_back(tmp_path):
    project = Project(tmp_path, TRAIN)
    for lr in 1, 2, 3:
        project.write("workflow.tape", TRAIN.replace("lr=1", f"lr={lr}"))
        ran(project)
    assert kept(project) == ["1\n", "2\n"]
    project.edit("lr=3", "lr=1")
    (project.out / "Train/Baseline.baseline").rename(tmp_path / "unwanted")
    min(project.out.glob(".attic/*/*/*")).rename(project.out / "Train/Baseline.baseline")
    assert ran(project) == set()


@pytest.mark.parametrize("ending", ["exit 1", "kill -9 $$", "true"])
def test_a_failed_folder_is_kept(tmp_path, ending):
    project = Project(tmp_path, f"task Train > out {{ echo precious > checkpoint; {ending} }}")
    ran(project, status=1)
    assert states(project) == {"Train": "failed"}
    ran(project, status=1)
    assert kept(project, "checkpoint") == ["precious\n"]


def test_files_that_somebody_put_in_a_folder_are_kept(tmp_path):
    project = Project(tmp_path, TRAIN)
    project.write("out/Train/Baseline.baseline/notes", "mine")
    ran(project)
    assert kept(project, "notes") == ["mine"]


def test_replacing_a_result_needs_consent_and_shows_what_is_at_stake(tmp_path):
    project = Project(tmp_path, TRAIN)
    ran(project)
    project.edit("lr=1", "lr=2")
    result = project("run")
    assert result.status == 2
    assert "Train/Baseline.baseline" in result.out and "lr: 1 -> 2" in result.out and "took" in result.out
    assert output(project, "Train").read_text() == "1\n"


def test_checkpoints_behind_a_link_survive_everything(tmp_path):
    project = Project(tmp_path, LINKED)
    project.write("external/iter_1/weights", "precious")
    before = snapshot(tmp_path / "external")
    ran(project)
    project.edit("lr=1", "lr=2")
    assert "it will find its old work" in project("run", "-y").err
    for command in "gc", "invalidate", "run", "purge":
        assert project(command, "-y").status == 0
    assert not list(project.out.glob(".attic/*")) and not list(project.out.glob("Train/*"))
    assert snapshot(tmp_path / "external") == before


def test_a_folder_that_was_moved_to_another_disk_counts_and_is_never_deleted(tmp_path):
    project = Project(tmp_path, TRAIN)
    ran(project)
    folder = project.out / "Train/Baseline.baseline"
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    assert ran(project) == set()
    assert project("purge", "-y").status == 0
    assert (tmp_path / "elsewhere/out").read_text() == "1\n"


def test_across_disks_a_folder_is_set_aside_rather_than_copied(tmp_path, monkeypatch):
    def rename_within_a_disk(source, target, rename=os.rename):
        if "/.attic/" in target:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    project = Project(tmp_path, TRAIN)
    ran(project)
    monkeypatch.setattr(os, "rename", rename_within_a_disk)
    project.edit("lr=1", "lr=2")
    ran(project)
    assert kept(project) == ["1\n"]
    project("gc", "-y")
    assert os.listdir(project.out / "Train") == ["Baseline.baseline"]


def test_gc_takes_only_what_it_is_told_to(tmp_path):
    project = Project(tmp_path, TRAIN + "\ntask Other > out :: lr=1 { echo other > $out }")
    ran(project)
    project.edit("lr=1", "lr=2")
    ran(project)
    project.write("out/.attic/Train/Baseline.baseline/mine/notes", "not tapeflow's")
    assert project("gc").status == 2
    assert "Nothing" in project("gc", "--older-than", "1", "-y").out
    assert kept(project) == ["other\n", "1\n"]
    project("gc", "Other", "-y")
    assert kept(project) == ["1\n"]
    project.write("workflow.tape", "task Other > out :: lr=2 { echo other > $out }")
    project("gc", "-y")
    assert attic.entries(str(project.out), "Train/Baseline.baseline") == []
    assert kept(project, "notes") == ["not tapeflow's"]
    assert output(project, "Train").exists() and states(project) == {"Other": "done"}


@pytest.mark.parametrize("way", ["input", "parameter", "link"])
def test_gc_spares_what_is_still_in_use(tmp_path, way):
    project = Project(tmp_path, TRAIN)
    for lr in 1, 2, 3:
        project.write("workflow.tape", TRAIN.replace("lr=1", f"lr={lr}"))
        ran(project)
    first = min(project.out.glob(".attic/*/*/*"))
    if way == "link":
        (project.out / "Train/Old.run").symlink_to(first)
    else:
        project.edit("task Train", f'task Train {"<" if way == "input" else "::"} from="{first}/out"')
    assert "still leads there" in project("gc", "-y").err
    assert kept(project) == ["1\n"]


def test_remove_takes_read_only_folders_and_leaves_what_links_lead_to(tmp_path):
    (tmp_path / "doomed/locked").mkdir(parents=True)
    (tmp_path / "safe").mkdir(mode=0o555)
    (tmp_path / "doomed/locked/link").symlink_to(tmp_path / "safe")
    (tmp_path / "doomed/locked").chmod(0o555)
    remove(str(tmp_path / "doomed"))
    assert os.listdir(tmp_path) == ["safe"] and (tmp_path / "safe").stat().st_mode & 0o777 == 0o555
