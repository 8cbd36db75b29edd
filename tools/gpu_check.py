"""Check every CUDA path that this machine offers against fp32 on the CPU, then measure speed.

    python tools/gpu_check.py

It downloads nothing and stops after `--minutes`. The exit status is 0 only if all that is available ran and passed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from megatron_lite.architecture import Architecture
from megatron_lite.errors import UserError
from megatron_lite.families import new_architecture
from megatron_lite.layout import Layout, box_slices
from megatron_lite.model.initial import initial_weights
from megatron_lite.model.kernels import choose_kernels
from megatron_lite.parallel.groups import connect
from megatron_lite.settings import StepSettings
from megatron_lite.train.step import ParallelModel

SHAPE = {"layers": 2, "hidden_size": 256, "ffn_size": 1024, "heads": 8, "kv_heads": 2, "head_size": 64}
VOCABULARY, ROWS, LENGTH, EOD = 1001, 8, 256, 0
# The largest relative error of any tensor's gradient, and of the fall in loss after an update.
TOLERANCES = {"fp32": 2e-3, "bf16": 0.06, "fp8": 0.3}
BENCHMARK_SECONDS = 150


class Case(NamedTuple):
    name: str
    family: str
    settings: dict[str, Any]
    layout: Layout = Layout()
    window: int | None = None


def cases(gpus: int) -> list[Case]:
    plain, compiled = {"kernels": "torch", "compile": False}, {"kernels": "torch", "compile": True}
    documents, pair = {"document_attention": True, "reset_positions": True}, Layout(tp=min(gpus, 2))
    found = [
        Case("fp32", "qwen2", plain | documents | {"precision": "fp32"}, window=48),
        Case("bf16, full recomputation", "gemma", plain | {"recompute": "full", "z_loss": 1e-3}),
        Case("compiled", "olmo2", compiled),
        Case("compiled, documents, window", "mistral", compiled | documents | {"recompute": "selective"}, window=48),
    ]
    if gpus >= 2:
        widest = Layout(2, 2, min(gpus // 4, 4)) if gpus >= 4 else Layout(tp=2)
        found += [
            Case("data parallel", "qwen3", plain, Layout(dp=2)),
            Case("pipeline", "gemma", plain, Layout(pp=2)),
            Case("pipeline, one micro-batch", "llama2", plain | {"micro_batch_size": ROWS}, Layout(pp=2)),
            Case("uneven shares", "qwen2", plain | documents, Layout(tp=min(gpus, 7))),
            Case("compiled, parallel", "olmo2", compiled | documents, widest),
        ]
    engine = {"kernels": "transformer-engine", "compile": False}
    return [
        *found,
        Case("apex", "llama2", {"kernels": "apex", "compile": False}, pair),
        Case("Transformer Engine", "gemma", engine | {"compile": True}, pair),
        *(
            Case(f"FP8, {fp8}", "qwen2", engine | {"fp8": fp8}, pair)
            for fp8 in ("delayed", "current", "block", "mxfp8")
        ),
    ]


def describe(case: Case, **changes: Any) -> tuple[Architecture, StepSettings]:
    window = {"window": case.window} if case.window else {}
    # Without momentum or clipping, Adam's first moment is the latest gradient.
    base: dict[str, Any] = {"micro_batch_size": 2, "precision": "bf16", "beta1": 0.0, "clip": 0.0, "eod_token": EOD}
    architecture = new_architecture(case.family, vocab_size=VOCABULARY, **SHAPE, **window)
    return architecture, StepSettings(**base | case.settings | changes)


def measure(model: ParallelModel) -> tuple[list, float]:
    """This rank's pieces of the gradient, and how far one update lowers the loss."""
    random = np.random.default_rng(0)
    tokens = random.integers(1, VOCABULARY, (ROWS, LENGTH + 1)) * (random.random((ROWS, LENGTH + 1)) > 0.02)
    rows = np.array_split(tokens, model.groups.dp.size)[model.groups.dp.rank]
    model.load(initial_weights(model.architecture, seed=0))
    # The first step compiles, and gives delayed scaling its history.
    model.train_step(rows, learning_rate=0, step=0)
    if model.groups.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        model.find_gradients(rows, None, 0)
        torch.cuda.set_sync_debug_mode("default")
    before = model.train_step(rows, learning_rate=3e-4, step=0).loss
    gradients = [(piece, tensor.cpu().clone()) for kind, piece, tensor in model.state() if kind == "exp_avg"]
    return gradients, before - model.evaluate(rows)


def check(rank: int, case: Case, cuda: bool, folder: str) -> None:
    torch.set_num_threads(1)
    architecture, settings = describe(case)
    exact = describe(case, precision="fp32", kernels="torch", compile=False, fp8=None, recompute="none")[1]
    with connect(Layout(), torch.device("cpu")) as groups:
        pieces, expected_fall = measure(ParallelModel(architecture, groups, exact))
    expected = {piece.name: tensor for piece, tensor in pieces}

    os.environ["LOCAL_RANK"] = str(rank)
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=case.layout.world_size)
    with connect(case.layout) as groups:
        gradients, fall = measure(ParallelModel(architecture, groups, settings))
    errors = {"the fall in loss": abs(fall / expected_fall - 1)}
    for piece, tensor in gradients:
        whole = expected[piece.name]
        errors[f"{piece.name} {piece.box}"] = float((tensor - whole[box_slices(piece.box)]).norm() / whole.norm())
    dist.destroy_process_group()
    tolerance = TOLERANCES["fp8" if settings.fp8 else settings.precision]
    if wrong := {name: round(error, 4) for name, error in errors.items() if not error <= tolerance}:
        raise ArithmeticError(f"relative errors above {tolerance}: {wrong}")


def run(case: Case, cuda: bool, deadline: float) -> str:
    try:
        choose_kernels(*describe(case), torch.device("cuda" if cuda else "cpu"), None)
    except UserError as error:
        return f"not available: {error}"
    if time.monotonic() > deadline:
        return "FAILED: no time was left to run it"
    with tempfile.TemporaryDirectory() as folder:
        method = "spawn" if cuda else "fork"
        ranks = start_processes(check, (case, cuda, folder), case.layout.world_size, join=False, start_method=method)
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    return "FAILED: it hangs, or time ran out"
        except ProcessException as error:
            return f"FAILED: {error}"
        finally:
            for process in ranks.processes:
                process.kill()
    return "passed"


def benchmark(gpus: int, deadline: float) -> bool:
    """The ladder's 1B model where it fits, beside transformers where both fit, and across all GPUs."""
    large = torch.cuda.get_device_properties(0).total_memory > 70e9
    runs = [f"--model smollm2 --length 2048 --micro-batch 2 --rows {2 * gpus}" + f" --layout dp={gpus}" * (gpus > 1)]
    if large:
        runs.insert(0, "--model 1B --length 4096 --micro-batch 4 --rows 16 --no-peer")
    for arguments in runs:
        command = [sys.executable, str(Path(__file__).with_name("bench_training.py")), *arguments.split(), "--rounds=2"]
        print(f"\n$ python tools/bench_training.py {arguments}", flush=True)
        process = subprocess.Popen(command, start_new_session=True)
        try:
            if process.wait(max(deadline - time.monotonic(), 0)):
                return False
        except subprocess.TimeoutExpired:
            print("FAILED: time ran out")
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=7.75)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the cases with this in their name")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, run the cases on two CPU ranks")
    options = parser.parse_args()
    gpus, deadline = torch.cuda.device_count(), time.monotonic() + 60 * options.minutes
    if not gpus and not options.rehearse:
        parser.error("torch sees no GPU, so nothing was checked. --rehearse tries this tool itself on the CPU.")
    chosen = [case for case in cases(gpus or 2) if options.only in case.name]
    if not chosen:
        parser.error(f"no case has '{options.only}' in its name.")
    print(f"torch {torch.__version__},", f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "no GPU: a rehearsal")
    measures, passed = bool(gpus) and not options.only, True
    for case in chosen:
        verdict = run(case, bool(gpus), deadline - BENCHMARK_SECONDS * measures)
        print(f"{case.name:30}{case.layout}  {verdict}", flush=True)
        passed &= not verdict.startswith("FAILED")
    if measures:
        passed &= benchmark(gpus, deadline)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
