"""status, why, show, logs, summary, and ducttape's env, commands and explain."""

import csv
import json
import subprocess

import pytest

from tests.support.results import output, ran, snapshot
from tests.support.running import wait_until
from tests.support.workflows import Project, tapeflow

WORKFLOW = """\
    global {
      lr=3e-5
    }
    task Data < text=text.txt > out :: lang=(Lang: en ca) { echo $lang | cat $text - > $out }
    task Train < data=$out@Data > out :: lr=@ size=(Size: 1 7) .cpus=1 {
      echo training
      echo $lr $size | cat $data - > $out
    }
    task Score < model=$out@Train > out { wc -c < $model > $out }
    plan all { reach Score via (Lang: *) * (Size: *) }
    plan small { reach Train via (Lang: ca) }
    summary Results {
      of Score > Bytes { cat $out > $Bytes }
      of Data > Lines Name { wc -l < $out > $Lines; echo "=$TASK, $lang" > $Name }
    }
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, WORKFLOW)
    project.write("text.txt", "words\n")
    ran(project)
    return project


def test_looking_changes_nothing(project):
    project.edit("3e-5", "1e-5")
    before = snapshot(project.folder)
    for command in "status", "why", "show", "logs", "summary", "env", "commands", "explain", "versions":
        assert project(command).status == 0
    assert snapshot(project.folder) == before


def test_status_as_json(project):
    rows = json.loads(project("status", "Train/Size.7", "--json", "--set", "lr=1").out)
    assert rows == [{"task": "Train", "realization": "Size.7", "state": "stale", "reasons": ["lr: 3e-5 -> 1"]}]


def test_status_stays_short_and_expands_by_pattern(tmp_path):
    project = Project(
        tmp_path, "task T :: a=(A: 1..100) b=(B: 1..100) { true }\nplan p { reach T via (A: *) * (B: *) }"
    )
    compact = project("status").out
    assert "10,000 pending" in compact and len(compact.splitlines()) < 10
    assert project("status", "T/A.7+*").out.count("T/A.7") == 100
    assert not project.out.exists()


def test_why_traces_a_body_to_its_root_before_and_after_the_root_has_rerun(project):
    project.edit("echo $lang |", "echo $lang $lang |")
    for _ in range(2):
        lines = [line.strip() for line in project("why", "Score/Size.7").out.splitlines()]
        headings = [line.split()[0] for line in lines if " is " in line]
        assert headings == ["Score/Size.7", "Train/Size.7", "Data/Baseline.baseline"]
        assert "- echo $lang | cat $text - > $out" in lines and "+ echo $lang $lang | cat $text - > $out" in lines
        ran(project, "Data")
    ran(project, "Train")
    rows = json.loads(project("why", "Score/Size.7", "--json").out)
    assert [(row["state"], row["reasons"][0]["kind"]) for row in rows] == [
        ("stale", "input"),
        ("done", "input"),
        ("done", "body"),
    ]
    project("gc", "-y")
    assert "no longer in the attic" in project("why").out


def test_why_with_nothing_wrong(project):
    assert "Nothing is stale" in project("why").out
    assert project("why", "Data/Lang.ca").out == "Data/Lang.ca is done\n"


def test_show_names_the_line_that_each_value_comes_from(project):
    project.write("site.tconf", "\n\nglobal { lr=1e-5 }")
    ran(project, "-C", "site.tconf")
    (shown,) = json.loads(project("show", "Train/Size.7", "--json", "-C", "site.tconf").out)
    assert shown["branches"] == {"Lang": "en", "Size": "7"}
    assert shown["params"] == {
        "lr": {"value": "1e-5", "source": "site.tconf:3", "tracked": True},
        "size": {"value": "7", "source": "workflow.tape:5", "tracked": True},
        ".cpus": {"value": "1", "source": "workflow.tape:5", "tracked": False},
    }
    assert shown["inputs"]["data"][0]["path"] == str(output(project, "Data"))
    assert shown["outputs"] == {"out": {"path": str(output(project, "Train/Size.7")), "exists": True}}
    assert [attempt["state"] for attempt in shown["attempts"]] == ["done", "done"]
    assert shown["seconds"] >= 0 and len(shown["attic"]) == 1
    text = project("show", "Train/Size.7").out
    assert all(part in text for part in ("lr: 1e-5 -> 3e-5", "workflow.tape:2", "echo training", "Peak memory"))


def test_a_users_text_cannot_steer_the_terminal(tmp_path):
    text = r"""task T > out :: p="[bold]\u001b[2J" { echo "$p" | tee $out; printf '\xff\n' }"""
    project = Project(tmp_path, text + "\nsummary S { of T > C { cat $out > $C } }")
    ran(project)
    printed = [project(command).out for command in ("show", "logs", "env", "commands", "summary")]
    project.edit("2J", "3J")
    printed += [project(command).out for command in ("why", "status", "accept")]
    assert all("[bold]" in text and "\x1b" not in text for text in printed)


def test_logs(tmp_path):
    project = Project(tmp_path, "task T { echo said; echo complained >&2; false }")
    assert project("logs").status == 2
    ran(project, status=1)
    assert [line for line in project("logs", "-f").out.splitlines() if "==>" not in line] == ["said", "complained"]


def test_logs_follows_a_task_to_its_end(tmp_path):
    project = Project(tmp_path, "task T { echo first; until [ -e ../../../go ]; do sleep 0.02; done; printf last }")
    with project.start("run") as engine:
        wait_until(output(project, "T", "ducttape_stdout.txt").exists)
        with project.start("logs", "-f") as logs:
            first = logs.stdout.readline()
            project.write("go", "")
            assert (first, logs.stdout.read(), logs.wait()) == ("first\n", "last\n", 0)
        engine.communicate()


def test_summary_in_each_form(project):
    table = [
        ["Lang", "Size", "Bytes", "Lines", "Name"],
        *([lang, size, "16", "2", f"=Data, {lang}"] for lang in ("en", "ca") for size in "17"),
    ]
    assert project("summary").out.splitlines() == ["# Results", *map("\t".join, table)]
    rows = json.loads(project("summary", "Results", "--json").out)["Results"]
    assert rows == [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    assert list(csv.reader(project("summary", "--csv").out.splitlines()))[1] == ["en", "1", "16", "2", "'=Data, en"]
    assert "Did you mean 'Results'?" in project("summary", "Result").err


def test_summary_leaves_out_stale_results_and_says_so(project):
    project("invalidate", "Train/Size.7", "-y")
    result = project("summary", "Score", "--json")
    assert len(json.loads(result.out)["Results"]) == 3 and "Score/Size.7" in result.err


@pytest.mark.parametrize(("body", "message"), [("echo oops; false", "oops"), ("true", "wrote nothing to $Bytes")])
def test_a_failing_summary_keeps_the_other_cells(project, body, message):
    project.edit("cat $out > $Bytes", body)
    result = project("summary")
    assert result.status == 1 and message in result.err and "=Data, ca" in result.out


def test_a_value_too_large_for_the_environment_reaches_a_summary(tmp_path):
    text = f"task T :: p={'x' * 200_000} {{ true }}\nsummary S {{ of T > C {{ echo $p | wc -c > $C }} }}"
    project = Project(tmp_path, text)
    ran(project)
    assert json.loads(project("summary", "--json").out) == {"S": [{"C": "200001"}]}


def test_env_and_commands_are_bash(project):
    line = "workflow.tape", "-O", "out", "--set", "lr=it's $(low)"
    for mode, script in ("env", "echo $lr $size > $out"), ("commands", ""):
        printed = tapeflow(*line, mode, "Train", "Size.7", cwd=project.folder).out
        subprocess.run(["bash", "-euc", printed + script], check=True, capture_output=True)
        assert output(project, "Train/Size.7").read_text().endswith("it's $(low) 7\n")
        output(project, "Train/Size.7").unlink()


def test_explain_tells_what_a_plan_leaves_out(project):
    lines = [" ".join(line.split()) for line in project("explain", "-p", "small").out.splitlines()]
    assert {"Score: no plan reaches it", "Lang ca left out: en", "Size 1 left out: 7"} <= set(lines)


def test_tasks_that_write_one_column_of_a_summary_each_keep_their_value(tmp_path):
    text = """
        task Base { true }
        task Tuned :: lr=(Rate: 1 2) { true }
        summary S { of Base > Loss { echo 9 > $Loss } of Tuned > Loss { echo $lr > $Loss } }
    """
    project = Project(tmp_path, text)
    ran(project)
    assert project("summary", "--csv").out.split() == ["Rate,Base.Loss,Tuned.Loss", "1,9,1", "2,9,2"]
