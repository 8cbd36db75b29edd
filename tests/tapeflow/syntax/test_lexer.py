from hypothesis import given
from hypothesis import strategies as st
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Error, Keyword, Name, Number, String

from tapeflow.syntax.lexer import TapeLexer
from tests.support.paths import CASES, ROOT

SAMPLE = """
/* a /* nested */ task Comment */
global { size=(Size: 7 big=13) url=http://host/a#b plan="x" }
task Train < data=$text@Prepare[Language:*] > model :: .gpus=2 {
  case $size in 7) echo "}";; esac
  cat <<END
}
task NotATask
END
}
task Again calls Function > out
submitter mine :: COMMANDS { action run { eval "$COMMANDS" } }
plan all { reach Train via { (Size: *) } reach Last }
"""


def tokens(text):
    return [(kind, piece) for _, kind, piece in TapeLexer().get_tokens_unprocessed(text)]


def test_the_parts_of_a_workflow_are_told_apart():
    found = tokens(SAMPLE)
    assert [piece for kind, piece in found if kind is Name.Function] == [
        "Train",
        "Again",
        "Function",
        "run",
        "Train",
        "Last",
    ]
    assert set(found) >= {
        (Name.Label, "Size:"),
        (Name.Constant, "big"),
        (Number, "13"),
        (String, "http://host/a#b"),
        (Name.Attribute, "plan"),
        (Name.Variable, "$text@Prepare"),
        (Name.Label, "[Language:*]"),
        (Name.Attribute, ".gpus"),
        (Keyword, "esac"),
        (Name.Builtin, "eval"),
        (Comment.Multiline, " task Comment "),
    }


def test_real_workflows_keep_their_text_and_hold_no_errors():
    paths = [*CASES.rglob("*.tape"), *(ROOT / "workflows").rglob("*.tape")]
    assert paths
    for path in paths:
        found = tokens(path.read_text())
        assert "".join(piece for _, piece in found) == path.read_text(), path
        assert Error not in dict(found), path


@given(st.integers(0, len(SAMPLE)), st.integers(0, 30), st.text("{}()[]\"'$@=#/* \n", max_size=3))
def test_a_broken_workflow_keeps_its_text(start, length, insertion):
    text = SAMPLE[:start] + insertion + SAMPLE[start + length :]
    assert "".join(piece for _, piece in tokens(text)) == text


def test_pygments_finds_it():
    assert isinstance(get_lexer_for_filename("cluster.tconf"), TapeLexer)
