import json
import shutil
import subprocess

import pytest

from tapeflow.report.graph import Box, dot_lines, mermaid_lines
from tests.support.workflows import Project

WORKFLOW = """
task end > o :: n=(N: 1 2) { [ $n = 1 ]; touch $o; }
task node < o=$o@end[N:*] { true; }
task Apart { true; }
"""
AWKWARD = 'a"b\\N&amp;<i>`c`_d_'

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("graph"), WORKFLOW)
    project("run")
    return project


def drawn(dot):
    """The labels and edges that Graphviz itself draws."""
    graph = json.loads(subprocess.run(["dot", "-Tjson"], input=dot, capture_output=True, text=True, check=True).stdout)
    labels = [" ".join(step["text"] for step in box["_ldraw_"] if step["op"] == "T") for box in graph["objects"]]
    return labels, {(labels[edge["tail"]], labels[edge["head"]]) for edge in graph.get("edges", ())}


@needs_dot
def test_by_task(project):
    labels, edges = drawn(project("graph").out)
    assert sorted(labels) == ["Apart 1 done", "end 1 failed, 1 done", "node 1 pending"]
    assert edges == {("end 1 failed, 1 done", "node 1 pending")}


@needs_dot
def test_a_pattern_keeps_the_matches_and_what_they_need(project):
    labels, edges = drawn(project("graph", "node", "--by", "realization").out)
    assert labels == ["end Baseline.baseline done", "end N.2 failed", "node Baseline.baseline pending"]
    assert edges == {(labels[0], labels[2]), (labels[1], labels[2])}


def test_mermaid_never_uses_a_task_s_name_as_its_own_word(project):
    assert project("graph", "node", "--format", "mermaid").out.splitlines()[:4] == [
        "flowchart TD",
        '  n0("end<br>1 failed, 1 done"):::failed',
        '  n1("node<br>1 pending"):::pending',
        "  n0 --> n1",
    ]


@needs_dot
def test_a_name_stays_text_in_dot():
    assert drawn("\n".join(dot_lines([Box(AWKWARD, (AWKWARD,), "done", ())])))[0] == [AWKWARD]


def test_a_name_stays_text_in_mermaid():
    _, box, _ = mermaid_lines([Box(AWKWARD, (AWKWARD,), "done", ())])
    assert box == '  n0("a#34;b#92;N#38;amp#59;#60;i#62;#96;c#96;#95;d#95;"):::done'
