"""A run, worked out and checked before its model is built."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from megatron_lite.data.blending import normalise
from megatron_lite.errors import UserError, suggest, warn
from megatron_lite.parallel.groups import Groups
from megatron_lite.recipe.differences import Difference, differences
from megatron_lite.recipe.spec import Checkpoints, Recipe
from megatron_lite.train.exclusive import exclusive_use
from megatron_lite.train.feed import Feed
from megatron_lite.train.history import CHANGEABLE, Share, Training, changed_past, refuse_changes
from megatron_lite.train.options import MegatronOptions
from megatron_lite.train.start import Start, find_start
from megatron_lite.train.validate import Validator


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    megatron: MegatronOptions | None
    groups: Groups
    start: Start
    feed: Feed
    validator: Validator
    training: Training
    # To a resumed run, all of them allowed.
    changes: list[Difference]

    @property
    def last_step(self) -> int:
        return self.start.progress.step + self.feed.schedule.steps - self.start.progress.clock

    def steps_in(self, duration: str) -> int:
        return max(1, self.feed.schedule.steps_in(duration))


def make_plan(recipe: Recipe, megatron: MegatronOptions | None, groups: Groups, resources: ExitStack) -> Plan:
    # The loaders may warn at any time, and would on every rank.
    warn_once = warn if groups.world.rank == 0 else lambda message: None
    _check_saves(recipe.checkpoints)
    if recipe.checkpoints.folder and groups.world.rank == 0:
        resources.enter_context(exclusive_use(Path(recipe.checkpoints.folder)))
    # No rank may look for the newest checkpoint while another run can still add one.
    groups.world.sum(torch.zeros(1))
    start = find_start(recipe, megatron)
    _check_outside_the_parent(recipe.checkpoints.folder, start)
    feed = Feed(recipe, start, groups, warn_once)
    resources.callback(feed.loader.close)
    feed.check_batch_sizes(start.progress.clock)
    training = _training(recipe, start, feed)
    changes = _checked_changes(recipe, megatron, start, training)
    validator = resources.enter_context(closing(Validator(recipe, start, feed, megatron, warn_once)))
    return Plan(recipe, megatron, groups, start, feed, validator, training, changes)


def _check_saves(saves: Checkpoints) -> None:
    """Not a check of the recipe itself, which often leaves the folder to whoever launches it."""
    if saves.folder is None and (saves.every or saves.ephemeral_every or saves.keep_every or saves.protect):
        raise UserError("[checkpoints] asks for saves but has no `folder`. Add --set checkpoints.folder=FOLDER.")
    for key in saves.allow_changes:
        if key not in CHANGEABLE:
            raise UserError(f"allow_changes: '{key}' is not a setting that a resume checks. {suggest(key, CHANGEABLE)}")


def _check_outside_the_parent(folder: str | None, start: Start) -> None:
    if folder and start.stored and start.stored.path.resolve() == Path(folder).resolve():
        raise UserError(
            f"{folder} is the model that this run starts from. Saves there would be read in its place from now on. "
            "Save to another folder."
        )


def _training(recipe: Recipe, start: Start, feed: Feed) -> Training:
    contents = {name: tokens.order(0).content for name, tokens in feed.loader.sets.items()}
    mixes = [
        (clock, [Share(name, contents[name], share) for name, share in normalise(weights).items()])
        for clock, weights in feed.mixes
    ]
    first_clock = start.training.first_clock if start.resumed and start.training else start.progress.clock
    return Training(recipe=recipe, basis=feed.basis, mixes=mixes, origin=start.origin, first_clock=first_clock)


def _checked_changes(recipe: Recipe, megatron: MegatronOptions | None, start: Start, new: Training) -> list[Difference]:
    old, stored, progress = start.training, start.stored, start.progress
    if old is None or stored is None or not (start.resumed or (megatron and megatron.resumes_parent)):
        return []
    if megatron and megatron.evaluate_only:
        return []
    changes = changed_past(old, new, progress.clock, progress.step)
    if start.resumed:
        changes += differences(stored.architecture, start.architecture, "model")
    else:
        # Megatron-LLM checks no more than this, and people go on in a new folder to change the rest.
        changes = [change for change in changes if change.is_under("learning_rate", "optimizer.weight_decay")]

    def fix(keys: list[str]) -> str:
        if megatron:
            return f"--allow_changes {' '.join(keys)}"
        stretched = "learning_rate" in keys and old.recipe.length != recipe.length
        pin = "\nA longer run stretches its schedule, unless `learning_rate.horizon` holds the old length."
        return f"--set 'checkpoints.allow_changes={msgspec.json.encode(keys).decode()}'{pin * stretched}"

    return refuse_changes(changes, recipe.checkpoints.allow_changes, str(stored.path), fix)
