"""The training loop, which both `megatron-lite train` and finetune.py run on every rank."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from msgspec.structs import replace

from megatron_lite.errors import RunError, UserError
from megatron_lite.layout import Layout
from megatron_lite.model.initial import initial_weights
from megatron_lite.parallel.groups import connect
from megatron_lite.recipe.compute import step_settings
from megatron_lite.recipe.spec import Recipe
from megatron_lite.settings import TensorRole
from megatron_lite.train.announce import announce
from megatron_lite.train.failures import first_error_only, warnings_once
from megatron_lite.train.metrics import Reporter, Taken
from megatron_lite.train.options import MegatronOptions
from megatron_lite.train.plan import Plan, make_plan
from megatron_lite.train.saving import Saves
from megatron_lite.train.signals import Stopped, StopRequest
from megatron_lite.train.step import ParallelModel
from megatron_lite.train.validate import Interrupted


def train(recipe: Recipe, megatron: MegatronOptions | None = None) -> None:
    """Raises Stopped, once the state is saved, if a signal ends the run early."""
    with StopRequest() as stop, connect(_layout(recipe)) as groups, first_error_only():
        with _advice_on_memory(), ExitStack() as resources:
            with warnings_once():
                plan = make_plan(recipe, megatron, groups, resources)
            if groups.world.rank == 0:
                announce(plan)
            stopped = _Run(plan, stop, resources).finish() if _has_work(plan) else None
        # torchrun ends all ranks when one exits, so none may before the logs are closed.
        groups.world.sum(torch.zeros(1))
        if stopped:
            raise stopped


@contextmanager
def _advice_on_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{error}\nUse a smaller micro-batch, recomputation, or more TP or PP. "
            "`megatron-lite preflight` estimates the memory of a layout."
        ) from None


def _layout(recipe: Recipe) -> Layout:
    tp, pp, ranks = recipe.compute.tp, recipe.compute.pp, int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % (tp * pp):
        raise UserError(f"TP={tp} x PP={pp} does not divide the {ranks} rank(s) that were started. Change one of them.")
    return Layout(tp, pp, ranks // (tp * pp))


def _has_work(plan: Plan) -> bool:
    start, steps = plan.start, plan.feed.schedule.steps
    if start.progress.clock < steps or start.owes_validation or (plan.megatron and plan.megatron.evaluate_only):
        return True
    if not start.resumed or start.progress.clock > steps:
        hint = (
            "--train_iters is the iteration to stop at. Raise it, or count from 0 with --finetune."
            if plan.megatron
            else "`length` counts those too. Raise it, or count from 0 with parent.clock = 'reset'."
        )
        raise UserError(
            f"the run is to end after {steps} steps, but its checkpoint has taken {start.progress.clock}. {hint}"
        )
    if plan.groups.world.rank == 0:
        print(f"nothing to do: the run ended at step {start.progress.step}", flush=True)
    return False


class _Run:
    def __init__(self, plan: Plan, stop: StopRequest, resources: ExitStack) -> None:
        self._plan, self._stop, self._began = plan, stop, time.monotonic()
        recipe, start = plan.recipe, plan.start
        self._megatron = plan.megatron or MegatronOptions()
        self._progress = start.progress
        self._owes_validation = start.owes_validation
        self._skipped_in_a_row = 0
        self._log_every = plan.steps_in(recipe.log.every)
        folder = None if self._megatron.evaluate_only else recipe.checkpoints.folder
        self._saves = Saves(plan, Path(folder), resources) if folder else None
        self._model = self._load_model()
        self._reporter = Reporter(plan, resources) if plan.groups.world.rank == 0 else None

    def finish(self) -> Stopped | None:
        """Run to the last step, a pause or a stop."""
        if not self._megatron.evaluate_only:
            self._stop.listen()
            stopping, pausing = self._validate_if_owed(), False
            while not (stopping or pausing) and self._progress.step < self._plan.last_step:
                self._step()
                stopping, pausing = self._after_step()
            if self._saves:
                self._saves.wait()
            if stopping or self._progress.step < self._plan.last_step:
                return self._unfinished(stopping)
        self._evaluate_at_the_end()
        return None

    def _load_model(self) -> ParallelModel:
        plan, start = self._plan, self._plan.start
        settings = step_settings(plan.recipe, plan.feed.loader.eod)
        model = ParallelModel(start.architecture, plan.groups, settings, trainable=not self._megatron.evaluate_only)
        if start.checkpoint:
            model.load(start.read, start.updates)
        else:
            initial = plan.recipe.initial
            model.load(initial_weights(start.architecture, plan.recipe.seed, initial.std, initial.scale_by_depth))
        for line in model.describe():
            self._say(line)
        return model

    def _step(self) -> None:
        plan, before, began = self._plan, self._progress, time.perf_counter()
        schedule = plan.feed.schedule
        size = schedule.batch_size(before.clock)
        after = replace(
            before,
            step=before.step + 1,
            clock=before.clock + 1,
            samples=before.samples + size,
            tokens=before.tokens + size * plan.recipe.data.seq_length,
        )
        if after.step in plan.recipe.data.skip_steps:
            self._progress = replace(after, train=plan.feed.pass_over(before))
            self._say(f"step {after.step} is passed over, as asked")
            return
        tokens, mask, position = plan.feed.batch(before)
        rate = schedule.rate(before.clock - before.skipped)
        result = self._model.train_step(tokens, mask, learning_rate=rate, step=before.step)
        after = replace(after, skipped=after.skipped + 1) if result.skipped else replace(after, rate=rate)
        self._progress = replace(after, train=position)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if result.skipped else 0
        if after.step % self._log_every == 0 and plan.groups.device.type == "cuda":
            # The update is only queued. Logging would wait for it anyway, and so keep its time out of the speed.
            torch.cuda.synchronize()
        if self._reporter:
            # Megatron's log shows the rate that the next update will use.
            shown = schedule.rate(after.clock - after.skipped) if plan.megatron else rate
            self._reporter.step(self._progress, Taken(result, size, shown, time.perf_counter() - began))

    def _after_step(self) -> tuple[bool, bool]:
        """Log, validate and save. Gives whether the run is to stop, and whether to pause."""
        plan, step = self._plan, self._progress.step
        last, diverged = step == plan.last_step, self._skipped_in_a_row >= plan.recipe.optimizer.max_skipped
        if step % self._log_every == 0 or last or diverged:
            self._log()
        if diverged:
            raise RunError(
                f"the gradient has not been finite in the last {self._skipped_in_a_row} steps, up to step {step}. "
                "Their updates were skipped. Go back to a checkpoint with a lower learning rate, or check the data."
            )
        every = plan.validator.every
        self._owes_validation = bool(every and step % every == 0) or (last and not plan.megatron)
        stopping = self._validate_if_owed() or (not last and self._stop_is_asked())
        pausing = self._is_time_to_pause()
        if self._saves and (stopping or pausing or self._saves.is_due(step)):
            self._saves.save(self._model, self._progress, self._owes_validation)
        return stopping, pausing

    def _log(self) -> None:
        head: TensorRole = "embedding" if self._model.architecture.tied_embeddings else "head"
        norms = {"head_norm": self._model.weight_norm((head,))}
        if self._plan.recipe.log.weight_norm:
            norms["weight_norm"] = self._model.weight_norm()
        if self._reporter:
            self._reporter.log(self._progress, norms)

    def _validate_if_owed(self) -> bool:
        """Gives whether a stop cut it short. It is then made up for when the run is resumed."""
        if not self._owes_validation:
            return False
        try:
            losses, position = self._plan.validator.validate(self._model, self._progress, self._stop_is_asked)
        except Interrupted:
            return True
        self._progress, self._owes_validation = replace(self._progress, validation=position), False
        if self._reporter:
            self._reporter.losses(self._progress, losses, f"iteration {self._progress.step}")
        return False

    def _evaluate_at_the_end(self) -> None:
        validator, progress = self._plan.validator, self._progress
        losses = validator.validate(self._model, progress)[0] if self._plan.megatron else []
        test_losses = validator.test(self._model, progress)
        if self._reporter:
            self._reporter.losses(progress, losses, "the end of training for val data")
            self._reporter.losses(progress, test_losses, "the end of training for test data", "test")

    def _stop_is_asked(self) -> bool:
        return self._on_any_rank(self._stop.made)

    def _is_time_to_pause(self) -> bool:
        every, minutes = self._megatron.pause_every, self._megatron.pause_after_minutes
        if every and self._progress.step % every == 0:
            return True
        return minutes is not None and self._on_any_rank(time.monotonic() - self._began > 60 * minutes)

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._plan.groups.world.sum(torch.tensor([float(condition)])))

    def _unfinished(self, stopped: bool) -> Stopped | None:
        where = f"at step {self._progress.step} of {self._plan.last_step}"
        state = "The state is saved: run it again to go on." if self._saves else "Nothing was saved."
        if stopped:
            return Stopped(f"stopped on request {where}. {state}")
        self._say(f"pausing {where}. {state}")
        return None

    def _say(self, line: str) -> None:
        if self._plan.groups.world.rank == 0:
            print(line, flush=True)
