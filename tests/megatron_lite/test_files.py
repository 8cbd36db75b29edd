import os
from pathlib import Path

import pytest

from megatron_lite.errors import UserError
from megatron_lite.files import write_atomically


def test_only_a_plain_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.mkdir("folder")
    for name, complaint in {"pipe": "pipe or a device", "folder": "is a folder", "s3://bucket/a": "is a URL"}.items():
        with pytest.raises(UserError, match=complaint):
            write_atomically(Path(name), "scores")
    assert sorted(os.listdir()) == ["folder", "pipe"] and Path("pipe").is_fifo()
