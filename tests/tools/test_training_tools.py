"""The training benchmark and the GPU check, at their smallest."""

import re
import subprocess
import sys
import time

import pytest
import torch

from megatron_lite.parallel.buckets import Bucket
from tests.support.paths import ROOT
from tools import gpu_check

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the tools themselves"),
]


def test_the_benchmark_reports_every_contestant():
    options = "--model tiny --rows 2 --length 16 --micro-batch 1 --documents 4 --layout dp=2 --rounds 1"
    command = [sys.executable, ROOT / "tools/bench_training.py", *options.split()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    row = r"^(\S.*?) +[\d,]+ +\d+\.\d\d +\d+\.\d\d-\d+\.\d\d +\d+% +\d+% +[\d,]+$"
    assert re.findall(row, printed, re.MULTILINE) == [
        "megatron_lite",
        "megatron_lite, documents of 4",
        "megatron_lite, TP=1 PP=1 DP=2",
        "transformers",
        "transformers, tuned allocator",
        "transformers, DDP=2",
    ]
    assert "FLOPs per token" in printed and "matrix products" in printed and "2 ranks that only multiply" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--layout ep=2", "must name tp, pp and dp"),
        ("--layout tp", "is not a whole number"),
        ("--rounds 0", "is not a whole number"),
        ("--no-one-rank", "needs a --layout"),
        ("--kernels apex", "need a GPU"),
    ],
)
def test_the_benchmark_explains_a_bad_option(options, message):
    command = [sys.executable, ROOT / "tools/bench_training.py", "--model=tiny", "--no-peer", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_the_gpu_check_tells_right_gradients_from_wrong(monkeypatch):
    monkeypatch.setattr(gpu_check, "LENGTH", 16)
    cases, deadline = {case.name: case for case in gpu_check.cases(2)}, time.monotonic() + 500
    assert gpu_check.run(cases["uneven shares"], False, deadline, "fork") == "passed"
    assert gpu_check.run(cases["apex"], False, deadline).startswith("not available")
    monkeypatch.setattr(Bucket, "_sum_shared", lambda bucket: None)
    verdict = gpu_check.run(cases["uneven shares"], False, deadline, "fork")
    assert re.match(r"FAILED.*layernorm\.weight", verdict, re.DOTALL)


def test_a_case_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(gpu_check, "measure", lambda *arguments, **changes: time.sleep(500))
    assert gpu_check.run(gpu_check.cases(1)[0], False, time.monotonic() + 1, "fork") == gpu_check.TOO_LONG
    assert gpu_check.run_trainer(1, time.monotonic()) == gpu_check.TOO_LONG


def test_the_gpu_check_trains_and_resumes_with_the_real_command():
    assert gpu_check.run_trainer(1, time.monotonic() + 500) == "passed"


def test_without_a_gpu_the_check_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    assert "nothing was checked" in capsys.readouterr().err
