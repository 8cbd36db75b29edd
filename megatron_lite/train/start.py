"""What a run starts from: its own newest checkpoint, else its parent, else fresh weights."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from megatron_lite.architecture import Architecture
from megatron_lite.checkpoint.folders import checkpoint_folders, is_checkpoint_name, latest
from megatron_lite.checkpoint.manifest import Ancestor
from megatron_lite.checkpoint.opened import Checkpoint
from megatron_lite.checkpoint.read import open_checkpoint
from megatron_lite.checkpoint.tokenizer_files import files_with_tokenizer
from megatron_lite.checkpoint.transform import (
    own_tokenizer,
    with_architecture,
    with_tokenizer,
    with_vocabulary,
)
from megatron_lite.data.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.errors import UserError, warn
from megatron_lite.layout import Box, Kind
from megatron_lite.progress import Progress
from megatron_lite.recipe.inherit import inherited_progress
from megatron_lite.recipe.spec import CARRIED, Parent, Recipe
from megatron_lite.train.history import Origin, Training, stored_training
from megatron_lite.train.options import MegatronOptions


@dataclass(frozen=True, kw_only=True)
class Start:
    architecture: Architecture
    tokenizer: Tokenizer | None
    model_files: dict[str, bytes]
    progress: Progress = field(default_factory=Progress)
    # As it lies on the disk, and fitted to the recipe's model and tokenizer.
    stored: Checkpoint | None = None
    checkpoint: Checkpoint | None = None
    # Of the run that wrote the checkpoint, which is this one if `resumed`.
    training: Training | None = None
    resumed: bool = False
    kept: tuple[str, ...] = ()
    origin: Origin | None = None
    parent_rate: float | None = None
    lineage: tuple[Ancestor, ...] = ()

    @property
    def updates(self) -> int:
        return self.stored.description.updates if self.stored and "moments" in self.kept else 0

    @property
    def owes_validation(self) -> bool:
        return self.resumed and self.training is not None and self.training.owes_validation

    @property
    def stored_progress(self) -> Progress:
        return (self.stored and self.stored.description.progress) or Progress()

    def read(self, name: str, box: Box, kind: Kind) -> torch.Tensor | None:
        """None for what is absent or reset."""
        part = {"exp_avg": "moments", "exp_avg_sq": "moments", "ema": "ema"}.get(kind)
        if self.checkpoint is None or not self.checkpoint.holds(kind, name) or (part and part not in self.kept):
            return None
        return self.checkpoint.read(name, box, kind)


def newest_in(folder: str | None) -> Checkpoint | None:
    if folder is None:
        return None
    root = Path(folder)
    if root.is_symlink() and not root.exists():
        raise UserError(
            f"{root} is a link to {root.readlink()}, which does not exist. "
            "A relative link starts from its own folder: link to an absolute path."
        )
    if latest(root):
        return open_checkpoint(root)
    if others := checkpoint_folders(root):
        raise UserError(f"{root} holds {others[-1].name}, which a save could replace. Save to an empty folder.")
    return None


def _saved_in(checkpoint: Checkpoint, folder: str | None) -> bool:
    return folder is not None and checkpoint.path.resolve().parent == Path(folder).resolve()


def find_start(recipe: Recipe, megatron: MegatronOptions | None) -> Start:
    tokenizer = megatron.tokenizer if megatron else None
    if tokenizer is None and recipe.data.tokenizer:
        tokenizer = load_tokenizer(recipe.data.tokenizer)
    newest = newest_in(recipe.checkpoints.folder)
    if newest and (training := stored_training(newest.description)):
        # finetune.py's scripts name one folder in --load and --save whatever their other flags.
        if recipe.parent and megatron is None:
            _refuse_a_child_in_its_parents_folder(recipe.parent, newest, training)
        return _resume(recipe, newest, training, tokenizer)
    parent = _open_parent(recipe.parent) if recipe.parent else None
    if newest and (parent is None or parent.path.resolve() != newest.path.resolve()):
        raise UserError(
            f"{recipe.checkpoints.folder} holds {newest.path.name}, which is neither this run's nor its parent. "
            "Save to an empty folder."
        )
    if recipe.parent and parent:
        return _fork(recipe, recipe.parent, parent, tokenizer, megatron is not None and megatron.restarts_rate)
    if recipe.model is None:
        raise UserError("the recipe names no model. Give [model] to train from scratch, or a checkpoint in [parent].")
    architecture = _holding(recipe.model, tokenizer)
    return Start(
        architecture=architecture,
        tokenizer=tokenizer,
        model_files=files_with_tokenizer({}, tokenizer) if tokenizer else {},
    )


def _open_parent(parent: Parent) -> Checkpoint:
    if parent.checkpoint is None:
        raise UserError(
            "[parent] names no `checkpoint`. Set parent.checkpoint, or remove the table to start from scratch."
        )
    return open_checkpoint(parent.checkpoint, parent.step)


def _refuse_a_child_in_its_parents_folder(parent: Parent, newest: Checkpoint, training: Training) -> None:
    """It would be taken for the parent going on: nothing would be reset, and retention would remove the parent."""
    began_so = training.origin is not None and training.origin.kept == _kept(parent)
    if _lies_beside(parent, newest) and _kept(parent) != CARRIED and not began_so:
        raise UserError(
            f"checkpoints.folder is {newest.path.parent}, where the parent's run saves. Give this run its own folder."
        )


def _lies_beside(parent: Parent, newest: Checkpoint) -> bool:
    """Whether the parent is named as the root of `newest`, or as one of that root's checkpoints."""
    if parent.checkpoint is None:
        return False
    root, named = newest.path.resolve().parent, Path(parent.checkpoint).resolve()
    return named == root or (named.parent == root and is_checkpoint_name(named.name))


def _resume(recipe: Recipe, newest: Checkpoint, training: Training, tokenizer: Tokenizer | None) -> Start:
    stored, origin = newest, training.origin if recipe.parent else None
    if recipe.parent and (parent := _parent_if_readable(recipe.parent, newest)):
        if not _saved_in(parent, recipe.checkpoints.folder):
            origin = _origin(recipe.parent, parent)
        elif (earlier := stored_training(parent.description)) and parent.digest() != newest.digest():
            warn(f"going back from {newest.path.name} to {parent.path.name}, as will every launch that names that step")
            stored, training = parent, earlier
    checkpoint, tokenizer = _fitted(stored, recipe.model, tokenizer)
    return Start(
        architecture=checkpoint.architecture,
        tokenizer=tokenizer,
        model_files=checkpoint.model_files,
        progress=stored.description.progress or Progress(),
        stored=stored,
        checkpoint=checkpoint,
        training=training,
        resumed=True,
        kept=_available(CARRIED, stored),
        origin=origin,
        parent_rate=training.basis.parent_rate,
        lineage=stored.description.lineage,
    )


def _parent_if_readable(parent: Parent, newest: Checkpoint) -> Checkpoint | None:
    """A run does not need its parent any more, which may have been removed since."""
    try:
        return _open_parent(parent)
    except UserError as error:
        if _lies_beside(parent, newest):
            raise
        warn(f"the parent cannot be read, so {newest.path} is taken to descend from it: {error}")
        return None


def _fork(recipe: Recipe, parent: Parent, stored: Checkpoint, tokenizer: Tokenizer | None, restart_rate: bool) -> Start:
    old = stored.description.progress or Progress()
    if old.step and not parent.keeps("step") and _saved_in(stored, recipe.checkpoints.folder):
        raise UserError(
            f"this run counts its steps from 0, and would save over its parent {stored.path}. Save elsewhere."
        )
    if parent.moments == "keep" and not stored.holds("exp_avg"):
        raise UserError(f"parent.moments is 'keep', but {stored.path} holds no Adam moments. Set it to 'reset'.")
    progress = inherited_progress(parent, old)
    if restart_rate:
        progress = replace(progress, skipped=progress.clock)
    checkpoint, tokenizer = _fitted(stored, recipe.model, tokenizer)
    origin = _origin(parent, stored)
    return Start(
        architecture=checkpoint.architecture,
        tokenizer=tokenizer,
        model_files=checkpoint.model_files,
        progress=progress,
        stored=stored,
        checkpoint=checkpoint,
        training=stored_training(stored.description),
        kept=_available(origin.kept, stored),
        origin=origin,
        parent_rate=old.rate,
        lineage=stored.child_lineage(),
    )


def _origin(parent: Parent, stored: Checkpoint) -> Origin:
    step = stored.description.step
    return Origin(model=stored.architecture, weights=stored.fingerprint(), step=step, kept=_kept(parent))


def _kept(parent: Parent) -> tuple[str, ...]:
    return tuple(part for part in CARRIED if parent.keeps(part))


def _available(parts: tuple[str, ...], stored: Checkpoint) -> tuple[str, ...]:
    held = {"moments": stored.holds("exp_avg"), "ema": stored.holds("ema")}
    return tuple(part for part in parts if held.get(part, stored.description.progress is not None))


def _holding(architecture: Architecture, tokenizer: Tokenizer | None) -> Architecture:
    return replace(architecture, vocab_size=max(architecture.vocab_size, tokenizer.vocab_size if tokenizer else 0))


def _fitted(
    checkpoint: Checkpoint, model: Architecture | None, tokenizer: Tokenizer | None
) -> tuple[Checkpoint, Tokenizer | None]:
    chosen = tokenizer or own_tokenizer(checkpoint)
    if model:
        # The model's own tokenizer keeps the rows that it has, but may have tokens that never had one.
        rows = min(checkpoint.architecture.vocab_size, chosen.vocab_size) if chosen else 0
        model = _holding(replace(model, vocab_size=max(model.vocab_size, rows)), tokenizer)
        checkpoint = with_architecture(with_vocabulary(checkpoint, model.vocab_size), model)
    return with_tokenizer(checkpoint, tokenizer) if tokenizer else checkpoint, chosen
