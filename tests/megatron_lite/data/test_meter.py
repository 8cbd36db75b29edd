import re
import sys

import pytest

from megatron_lite.data import meter
from megatron_lite.data.corpus import Corpus
from tests.support.tokens import RECORDED


@pytest.mark.parametrize(("terminal", "shown"), [(False, "100% read, 181 records\n"), (True, "181 records.*━.*100%")])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, capsys, terminal, shown):
    monkeypatch.setattr(meter, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(meter, "_SECONDS_BETWEEN_FRAMES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    corpus = Corpus([str(RECORDED / "*.jsonl")])
    with meter.meter(corpus) as tick:
        for _ in corpus.map(dict):
            tick()
    assert re.search(shown, capsys.readouterr().err)
