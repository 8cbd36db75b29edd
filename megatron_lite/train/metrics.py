"""Turn steps and validations into Megatron's log lines and into named metrics."""

import math
import os
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from megatron_lite.costs import flops_per_token
from megatron_lite.model.kernels import peak_flops
from megatron_lite.progress import Progress
from megatron_lite.train.plan import Plan
from megatron_lite.train.sinks import JsonLines, Metrics, TensorBoard, WeightsAndBiases
from megatron_lite.train.step import StepResult
from megatron_lite.train.validate import Loss

_CUDA_MEMORY = {
    "mem-reserved-bytes": "reserved_bytes.all.current",
    "mem-allocated-bytes": "allocated_bytes.all.current",
    "mem-allocated-count": "allocation.all.current",
}


@dataclass(frozen=True)
class Taken:
    result: StepResult
    batch_size: int
    learning_rate: float
    seconds: float


class Reporter:
    """Lives on one rank. Speeds count the time in steps alone, without validations and saves."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        recipe, groups = plan.recipe, plan.groups
        self._plan = plan
        self._taken: list[Taken] = []
        peak = peak_flops(groups.device, recipe.compute.precision)
        flops = flops_per_token(plan.start.architecture, recipe.data.seq_length)
        self._peak_tokens_per_second = peak * groups.world.size / flops
        files = {os.path.realpath(path) for path in (recipe.log.jsonl, os.environ.get("TAPEFLOW_METRICS")) if path}
        self._sinks: list[JsonLines | WeightsAndBiases] = [JsonLines(Path(path)) for path in files]
        if recipe.log.wandb_project:
            self._sinks.append(resources.enter_context(closing(WeightsAndBiases(recipe))))
        self._board = None
        if recipe.log.tensorboard:
            board = TensorBoard(recipe.log.tensorboard, recipe, plan.start.progress.step, plan.start.resumed)
            self._board = resources.enter_context(closing(board))
        self._board_every = plan.steps_in(recipe.log.tensorboard_every)

    def step(self, progress: Progress, taken: Taken) -> None:
        self._taken.append(taken)
        if self._board and progress.step % self._board_every == 0:
            constants = {"loss_scale": 1.0, "world_size": self._plan.groups.world.size}
            metrics = self._summary([taken]) | constants | _memory()
            self._board.write(metrics, progress.step, progress.samples, flush=False)

    def log(self, progress: Progress, norms: Metrics) -> None:
        """Report the steps since the last call."""
        taken, self._taken = self._taken, []
        if not taken:
            return
        metrics = self._summary(taken)
        skipped = sum(step.result.skipped for step in taken)
        not_finite = sum(not math.isfinite(step.result.loss) for step in taken)
        fields = [
            f"iteration {progress.step:8d}/{self._plan.last_step:8d}",
            f"consumed samples: {progress.samples:12d}",
            f"elapsed time per iteration (ms): {1000 * metrics['seconds_per_step']:.1f}",
            f"rate (tokens/sec): {metrics['tokens_per_second']:.2f}",
            f"learning rate: {metrics['learning_rate']:.3E}",
            f"global batch size: {taken[-1].batch_size:5d}",
            f"lm loss: {metrics['loss']:.6E}",
            "loss scale: 1.0",
            f"grad norm: {metrics['grad_norm']:.3f}",
            f"number of skipped iterations: {skipped:3d}",
            f"number of nan iterations: {not_finite:3d}",
            f"MFU: {metrics['mfu']:.1%}",
        ]
        print(f" {' | '.join(fields)} |", flush=True)
        counts = {"samples": progress.samples, "tokens": progress.tokens, "skipped": skipped}
        self._write(progress, {**metrics, **norms, **counts})
        if self._board:
            self._board.write(norms, progress.step, progress.samples)

    def losses(self, progress: Progress, losses: Sequence[Loss], moment: str, part: str = "validation") -> None:
        if not losses:
            return
        lines, metrics = [], {}
        for name, ema, value in losses:
            label = " ".join(filter(None, ("lm loss", name, "(EMA)" if ema else None)))
            lines.append(
                f" validation loss at {moment} | {label} value: {value:.6E} | {label} PPL: {_perplexity(value):.6E} | "
            )
            metrics[f"{'ema_' if ema else ''}{part}_loss{f'/{name}' if name else ''}"] = value
        rule = "-" * (max(map(len, lines)) + 1)
        print(rule, *lines, rule, sep="\n", flush=True)
        self._write(progress, metrics)
        if self._board:
            step = progress.step
            if self._plan.megatron and part == "test":
                # Where Megatron-LLM puts it.
                step, metrics = 0, {"validation_loss": metrics["test_loss"]}
            if "validation_loss" in metrics:
                metrics["validation_perplexity"] = _perplexity(metrics["validation_loss"])
            self._board.write(metrics, step, progress.samples)

    def _write(self, progress: Progress, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink.write({"step": progress.step, "total_steps": self._plan.last_step, **metrics})

    def _summary(self, taken: Sequence[Taken]) -> dict[str, float]:
        results = [step.result for step in taken if not step.result.skipped] or [taken[-1].result]
        seconds = sum(step.seconds for step in taken)
        tokens = sum(step.batch_size for step in taken) * self._plan.recipe.data.seq_length
        metrics = {
            "loss": statistics.fmean(result.loss for result in results),
            "learning_rate": taken[-1].learning_rate,
            "grad_norm": taken[-1].result.grad_norm,
            "log_normalizer": statistics.fmean(result.log_normalizer for result in results),
            "batch_size": taken[-1].batch_size,
            "seconds_per_step": seconds / len(taken),
            "tokens_per_second": tokens / seconds,
            "mfu": tokens / seconds / self._peak_tokens_per_second,
        }
        if self._plan.recipe.optimizer.z_loss:
            metrics["z_loss"] = statistics.fmean(result.z_loss for result in results)
        return metrics


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


def _memory() -> dict[str, float]:
    stats = torch.cuda.memory_stats()
    on_gpu = {tag: stats.get(key, 0) for tag, key in _CUDA_MEMORY.items()}
    return on_gpu | {"mem-host-bytes": psutil.Process().memory_info().rss}
