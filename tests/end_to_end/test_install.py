"""The project as a stranger gets it: from a wheel or a git URL, in a new environment, outside the checkout."""

import os
import re
import sys
from importlib.metadata import version

import pytest

from tests.support.commands import run
from tests.support.paths import REFERENCE, ROOT
from tests.support.tiny_workflow import write_tiny_config


@pytest.mark.parametrize("package", ["tapeflow", "megatron_lite"])
def test_help_needs_no_torch(package):
    script = f"import sys; sys.modules['torch'] = None; from {package}.cli.main import main; main()"
    assert re.search(r"^\s+(init|preflight)\s", run(sys.executable, "-c", script, "--help"), re.MULTILINE)


@pytest.mark.parametrize("program", ["tapeflow", "megatron-lite"])
def test_version(program):
    assert run(program, "--version") == f"{program} {version('tapeflow')}\n"


@pytest.mark.slow
def test_wheel_and_git_url(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    torch = f"torch=={version('torch').partition('+')[0]}"
    run(programs / "pip", "install", "--no-compile", torch, *tmp_path.glob("*.whl"))

    # Not activated, and without the checkout's environment.
    elsewhere = [folder for folder in os.get_exec_path() if not folder.startswith(sys.prefix)]
    outside = {"cwd": tmp_path, "env": os.environ | {"PATH": os.pathsep.join(elsewhere)}}
    run(programs / "tapeflow", "init", ".", **outside)
    config = write_tiny_config(tmp_path)
    assert "better" in run(
        programs / "tapeflow", "run", "workflow.tape", "--plan", "annealing", "-C", config, **outside
    )
    run(programs / "tapeflow", "report", "workflow.tape", "-C", config, "--to", "report.html", **outside)
    assert run(programs / "megatron-lite", "repo", **outside).startswith(str(tmp_path))

    if REFERENCE.is_dir():
        activated = os.environ | {"PATH": os.pathsep.join([str(programs), *elsewhere])}
        run(programs / "python", REFERENCE.parent / "checks/reference_run.py", cwd=tmp_path, env=activated)

    run(programs / "pip", "install", "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    run(programs / "tapeflow", "init", "from_git", "ladder", **outside)
    assert "Results/Baseline.baseline" in run(programs / "tapeflow", "list", "from_git/ladder.tape", **outside)
