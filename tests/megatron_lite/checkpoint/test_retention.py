import json
import re
import shutil

import pytest

from megatron_lite.checkpoint import retention as retention_module
from megatron_lite.checkpoint.retention import Retention, Saved, apply_retention, expired
from megatron_lite.errors import UserError
from tests.support.checkpoints import MEGATRON, save_step, steps_in
from tests.support.paths import GOLDEN
from tests.support.toolchain import megatron_lite

RECORDED = {
    case["name"]: case for case in json.loads((GOLDEN / "recipes/checkpoint_rotation.json").read_text())["cases"]
}
# Where the recorded result is a fault, what should go instead.
CORRECTED = {
    "protect name misspelt": ["ckpt_000200"],
    "protect name with slash": ["ckpt_200"],
    "non-numeric complete": [],
    "suffix after number": [],
    "stale higher steps after rollback": ["ckpt_900"],
    # The protected folder is not a checkpoint, and goes as every half-written one does.
    "protected half-written survives": ["ckpt_100", "ckpt_300"],
}


@pytest.mark.parametrize("name", [name for name, case in RECORDED.items() if case["inputs"]["keep"] > 0])
def test_the_recorded_rotations_without_their_faults(tmp_path, name):
    inputs = RECORDED[name]["inputs"]
    # The recorded module went by step. Only the rollback case lists its folders in the order of their saves.
    entries = (
        inputs["entries"] if "rollback" in name else sorted(inputs["entries"], key=lambda entry: (len(entry), entry))
    )
    folders = {}
    for entry in entries:
        step = re.fullmatch(r"ckpt_(\d+)", entry)
        if entry in inputs["incomplete"]:
            folders[entry] = tmp_path / f".iter_{len(folders):07d}.0a0a0a0a.partial"
        else:
            folders[entry] = save_step(tmp_path, int(step[1])) if step else tmp_path / entry.replace("ckpt", "iter")
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    protect = frozenset(int(entry.strip("/")[5:]) for entry in inputs["protect"])
    newest = [entry for entry in entries if folders[entry].name[-7:].isdigit()]
    step = int(newest[-1][5:]) if newest else 1
    save_step(tmp_path, step, retention=Retention(keep_last=inputs["keep"], protect=protect))
    removed = [entry for entry, folder in folders.items() if not folder.exists()]
    assert removed == CORRECTED.get(name, RECORDED[name]["delete"])


@pytest.mark.parametrize("name", ["keep 0 removes all", "keep -1 removes all"])
def test_a_count_that_would_remove_everything_is_refused(name):
    with pytest.raises(UserError, match="Leave it out to keep every checkpoint"):
        Retention(keep_last=RECORDED[name]["inputs"]["keep"])


@pytest.mark.parametrize(
    ("retention", "left"),
    [
        (Retention(), [4, 8, 12, 16, 20, 22]),
        (Retention(keep_last=1), [20, 22]),
        (Retention(keep_every=8), [8, 16, 20, 22]),
        (Retention(keep_last=3, keep_every=8), [8, 12, 16, 20, 22]),
        (Retention(keep_last=2, protect=frozenset({3, 20})), [3, 12, 16, 20, 22]),
    ],
)
def test_a_run_with_ephemeral_saves_between_permanent_ones(retention, left):
    saved = []
    for step in range(1, 23):
        saved.append(Saved(step, ephemeral=step % 4 != 0))
        gone = expired(saved, retention)
        saved = [entry for entry in saved if entry.step not in gone]
        assert saved[-1].step == step
        assert step % 4 or all(entry.step in retention.protect for entry in saved if entry.ephemeral)
    assert [entry.step for entry in saved] == left


def test_protection_outlasts_the_run_that_asked_for_it(tmp_path):
    save_step(tmp_path, 1, retention=Retention(protect=frozenset({1})))
    (save_step(tmp_path, 2) / "protected").touch()
    for step in (3, 4):
        save_step(tmp_path, step, retention=Retention(keep_last=1))
    assert steps_in(tmp_path) == [1, 2, 4]
    assert "protected" in megatron_lite("inspect", tmp_path, "--step", 2).stdout


@pytest.mark.parametrize("listed", ["link/iter_0000001", "root/iter_0000001/manifest.json", "root/iter_0000001/"])
def test_what_a_fork_waits_for_stays(tmp_path, listed):
    (tmp_path / "link").symlink_to(tmp_path / "root")
    retention = Retention(keep_last=1, keep_file=tmp_path / "keep")
    save_step(tmp_path / "root", 1, retention=retention)
    (tmp_path / "keep").write_text(f"\n{tmp_path}/{listed}\n")
    for step in (2, 3):
        save_step(tmp_path / "root", step, retention=retention)
    assert steps_in(tmp_path / "root") == [1, 3]


def test_the_keep_file_is_read_again_before_each_removal(tmp_path, monkeypatch):
    def remove_while_a_fork_arrives(folder):
        (tmp_path / "keep").write_text(f"{tmp_path}/iter_0000002\n")
        real(folder)

    for step in (1, 2, 3):
        save_step(tmp_path, step)
    real = shutil.rmtree
    monkeypatch.setattr(retention_module.shutil, "rmtree", remove_while_a_fork_arrives)
    apply_retention(tmp_path, Retention(keep_last=1, keep_file=tmp_path / "keep"))
    assert steps_in(tmp_path) == [2, 3]


def test_only_our_own_step_checkpoints_are_removed(tmp_path):
    root = tmp_path / "root"
    megatron_lite("convert", MEGATRON / "hf_tiny", root)
    shutil.copytree(MEGATRON / "iter_tp1_pp1/iter_0000012", root / "iter_0000012")
    (root / "iter_0000013").symlink_to(save_step(tmp_path / "elsewhere", 13))
    (save_step(root, 14) / "manifest.json").write_text("{")
    for step in (15, 16):
        save_step(root, step, retention=Retention(keep_last=1))
    assert steps_in(root) == [12, 13, 14, 16] and (root / "release").exists()


def test_the_checkpoint_that_a_run_went_back_to_outlives_those_it_abandoned(tmp_path):
    left = []
    for step in (4, 8, 12, 6, 10, 14):
        save_step(tmp_path, step, retention=Retention(keep_last=3))
        left.append(steps_in(tmp_path))
    assert left[3:] == [[4, 6, 12], [4, 6, 10], [6, 10, 14]]
