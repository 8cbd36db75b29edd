"""Two runs that are given one checkpoint folder."""

import errno
import os
import subprocess
import sys
from unittest import mock

import pytest

from megatron_lite.errors import UserError
from megatron_lite.train import exclusive
from megatron_lite.train.exclusive import LOCK, exclusive_use
from tests.support.training import train, watching_steps

HOLD = """
import pathlib, sys
from megatron_lite.train.exclusive import exclusive_use
with exclusive_use(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_a_second_run_is_refused_until_the_first_is_dead(holder, tmp_path, monkeypatch):
    monkeypatch.setattr(exclusive, "PATIENCE_SECONDS", 0)
    assert f"another run (process {holder.pid} on" in train(tmp_path / "run", status=2).output
    holder.kill()
    holder.wait()
    assert train(tmp_path / "run", "length=3 steps").steps() == [1, 2, 3]
    assert not (tmp_path / "run" / LOCK).exists()


def test_a_run_holds_its_folder_while_it_trains(tmp_path, monkeypatch):
    def intrude(*_):
        with pytest.raises(UserError, match="another run"), exclusive_use(tmp_path / "run"):
            pass

    monkeypatch.setattr(exclusive, "PATIENCE_SECONDS", 0)
    with watching_steps(intrude):
        assert train(tmp_path / "run", "length=3 steps").steps() == [1, 2, 3]


def test_a_run_waits_for_one_that_is_ending(holder, tmp_path):
    with mock.patch.object(exclusive, "warn", lambda _: holder.stdin.close()), exclusive_use(tmp_path / "run"):
        assert f"process {os.getpid()} on" in (tmp_path / "run" / LOCK).read_text()


def test_a_file_system_without_locks_gets_a_warning(tmp_path, capsys):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks")), exclusive_use(tmp_path):
        assert "nothing keeps a second run out" in capsys.readouterr().err
