"""The results that ducttape gave, for small workflows and for a real one."""

import json
import shutil

import pytest

from tests.support.paths import CASES, REFERENCE
from tests.support.workflows import tapeflow

REFUSALS = {"load": ("list", 2), "inputs": ("run", 2), "run": ("run", 1)}


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/expected.json")))
def test_case(case, tmp_path):
    shutil.copytree(CASES / case, tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    flags = [
        part for flag, key in (("-C", "config"), ("-p", "plan")) if expected[key] for part in (flag, expected[key])
    ]

    def invoke(command):
        return tapeflow(command, "workflow.tape", "-O", "out", *flags, cwd=tmp_path)

    if expected.get("error"):
        command, status = REFUSALS[expected["stage"]]
        refusal = invoke(command)
        assert (refusal.status, bool(refusal.err)) == (status, True)
        return
    assert sorted(invoke("list").out.split()) == sorted(expected["realizations"])
    assert invoke("run").status == 0
    assert {name: (tmp_path / "out" / name).read_text() for name in expected["outputs"]} == expected["outputs"]


@pytest.mark.skipif(not REFERENCE.is_dir(), reason="the reference workflow is not beside this checkout")
def test_every_plan_of_the_reference_workflow():
    def listing(plan):
        return tapeflow("list", "tower.tape", "-C", "listing.tconf", "-p", plan, cwd=REFERENCE)

    for plan, recorded in json.loads((REFERENCE / "listing.json").read_text())["plans"].items():
        assert sorted(listing(plan).out.split()) == sorted(recorded["realizations"]), plan
    assert "there is no task 'ContinuePretrainingWarmedUp'" in listing("warmed_up_train").err
