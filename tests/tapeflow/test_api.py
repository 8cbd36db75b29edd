import subprocess
import sys

import pytest

import tapeflow
from tests.support.workflows import Project

WORKFLOW = """
global { greeting=hello }
task Say > text :: greeting=@ name=(Name: ana bo) { echo "$greeting $name" > $text; }
task Count < text=@Say > words { wc -w < $text > $words; }
plan first { reach Say }
plan all { reach Count via (Name: *) }
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("api"), WORKFLOW)
    assert project("run", "Say").status == 0
    return project


def load(project, **options):
    return tapeflow.load(project.file, output=project.out, **options)


def test_realizations_are_those_of_the_command_line(project):
    assert [str(realization) for realization in load(project).realizations()] == project("list").out.split()
    assert [str(realization) for realization in load(project, plans="first").realizations()] == [
        "Say/Baseline.baseline"
    ]


def test_a_realization_knows_its_values_state_and_outputs(project):
    said, counted = load(project).realizations("*/Name.bo")
    assert (said.task, said.name, said.state, counted.state) == ("Say", "Name.bo", "done", "pending")
    assert (said.branches, said.params) == ({"Name": "bo"}, {"greeting": "hello", "name": "bo"})
    assert said.folder == project.out / "Say/Name.bo"
    assert said.outputs["text"].read_text() == "hello bo\n"
    assert load(project).output("Say/Name.bo", "text") == said.outputs["text"]


def test_a_stale_output_is_refused(project):
    config = project.write("other.tconf", "global { greeting=hola }")
    for options in {"settings": {"greeting": "hola"}}, {"configs": config}, {"configs": [str(config)]}:
        with pytest.raises(tapeflow.TapeflowError, match=r"not done, but stale \(greeting: hello -> hola\)"):
            load(project, **options).output("Say/Name.bo", "text")


@pytest.mark.parametrize(
    ("pattern", "name", "message"),
    [("Say", "text", "matches 2 realizations"), ("Say/Name.bo", "txet", "mean 'text'"), ("Sai", "text", "mean 'Say'")],
)
def test_a_slip_gets_a_hint(project, pattern, name, message):
    with pytest.raises(tapeflow.TapeflowError, match=message):
        load(project).output(pattern, name)


def test_state_is_read_afresh(tmp_path):
    project = Project(tmp_path, "task T { true; }")
    workflow = load(project)
    assert workflow.realizations()[0].state == "pending"
    assert not project.out.exists()
    project("run")
    assert workflow.realizations()[0].state == "done"


def test_warnings_are_python_s(tmp_path):
    with pytest.warns(UserWarning, match="Gone"):
        load(Project(tmp_path, "task T { true; }\nplan p { reach T, Gone }"))


def test_importing_the_package_loads_nothing_else():
    code = "import sys, tapeflow; print(*(name for name in sys.modules if name.startswith('tapeflow')))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tapeflow\n"
