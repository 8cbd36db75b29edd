"""finetune.py's flags, and the checkpoints that they name, as a recipe."""

import os
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from megatron_lite.checkpoint.megatron import MEGATRON_ARGS
from megatron_lite.checkpoint.opened import Checkpoint
from megatron_lite.checkpoint.read import open_checkpoint
from megatron_lite.cli.megatron.finetune_flags import note_no_effect, refuse_together, require
from megatron_lite.cli.megatron.finetune_model import architecture_from, tokenizer_from
from megatron_lite.cli.megatron.finetune_schedule import schedules_from
from megatron_lite.data.mixes import absolute_path, parse_weight
from megatron_lite.data.split import Part
from megatron_lite.errors import UserError, warn
from megatron_lite.layout import Layout
from megatron_lite.recipe import spec
from megatron_lite.recipe.stages import MixStage
from megatron_lite.schedule import Schedule
from megatron_lite.train.history import stored_training
from megatron_lite.train.options import DataPath, MegatronOptions
from megatron_lite.train.start import newest_in

_DEFAULT_SPLIT = "969,30,1"
_HELD_OUT_FLAGS: dict[Part, str] = {"validation": "valid_data_path", "test": "test_data_path"}


def translate(flags: Namespace, ranks: int) -> tuple[spec.Recipe, MegatronOptions]:
    refuse_together(flags, "finetune", "annealing", "The first resets Adam's moments, and the second keeps them")
    refuse_together(flags, "override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler", "Choose one")
    if flags.eval_only:
        require(flags, "load", "with --eval_only")
        note_no_effect(flags, "save", "--eval_only trains nothing")
        flags.save, flags.lr = None, flags.lr or flags.min_lr
    checkpoint, resumed = _checkpoint(flags)
    parent = _parent(flags, checkpoint, resumed)
    continues = parent is not None and parent.preset == "continue" and not flags.no_load_optim
    _fill_in(flags, checkpoint)
    compute = _compute(flags, checkpoint, ranks)
    tokenizer = tokenizer_from(flags, checkpoint)
    model = architecture_from(flags, checkpoint, tokenizer)
    training_data, held_out = _data_paths(flags)
    batch_size = flags.global_batch_size or compute.micro_batch * ranks // (compute.tp * compute.pp)
    schedules = schedules_from(flags, batch_size, checkpoint if resumed or continues else None)
    recipe = spec.Recipe(
        name=Path(flags.save).resolve().name if flags.save else "finetune",
        length=f"{schedules.steps} steps",
        seed=flags.seed,
        model=model,
        parent=parent,
        initial=spec.Initial(std=flags.init_method_std, scale_by_depth=True),
        data=_data(flags),
        sources={path: spec.Source(path=path) for path in training_data.drawn},
        mix=(MixStage(weights=training_data.drawn if training_data.weighted else {}),),
        batch=schedules.batch,
        learning_rate=schedules.learning_rate,
        optimizer=_optimizer(flags, schedules.weight_decay),
        compute=_with_recomputation(flags, compute, model.layers),
        validation=spec.Validation(every=_steps(flags.eval_interval), batches=flags.eval_iters),
        checkpoints=_checkpoints(flags, schedules.stretched),
        log=_log(flags),
    )
    return recipe, MegatronOptions(
        tokenizer=tokenizer,
        held_out=held_out,
        resumes_parent=continues,
        restarts_rate=flags.no_load_optim,
        evaluate_only=flags.eval_only,
        pause_every=flags.exit_interval,
        pause_after_minutes=flags.exit_duration_in_mins,
    )


def _steps(count: int | None) -> str | None:
    return f"{count} steps" if count else None


def _checkpoint(flags: Namespace) -> tuple[Checkpoint | None, bool]:
    """What the run will start from, and whether that is its own."""
    if flags.use_checkpoint_args or flags.load_iters is not None:
        require(flags, "load", "with --use_checkpoint_args or --load_iters")
    newest = newest_in(flags.save or None)
    if newest and (training := stored_training(newest.description)):
        for name in ("finetune", "annealing", "no_load_optim"):
            note_no_effect(flags, name, "the run in --save has begun, and is resumed whole")
        # An earlier iteration of the run itself may be named.
        inside = flags.load and Path(flags.load).resolve().is_relative_to(Path(flags.save).resolve())
        is_anneal = training.origin is not None and set(training.origin.kept) == spec.KEPT_BY_PRESET["anneal"]
        if inside and flags.annealing and not (is_anneal or flags.no_load_optim):
            raise UserError(
                f"--annealing would save over the run that it starts from. Give another --save than {flags.save}."
            )
        named = open_checkpoint(flags.load, flags.load_iters) if inside else newest
        return named if named.path.resolve().parent == newest.path.resolve().parent else newest, True
    return open_checkpoint(flags.load, flags.load_iters) if flags.load else None, False


def _parent(flags: Namespace, checkpoint: Checkpoint | None, resumed: bool) -> spec.Parent | None:
    if not flags.load or checkpoint is None:
        if flags.finetune or flags.annealing:
            require(flags, "load", "with --finetune or --annealing")
        return None
    progress = checkpoint.description.progress
    if resumed and (training := stored_training(checkpoint.description)):
        progress = None if training.origin is None or training.origin.step is None else progress
    preset: spec.Preset = "anneal" if flags.annealing else "finetune" if flags.finetune or not progress else "continue"
    moments: spec.Choice | None = "reset" if flags.no_load_optim else None
    load = os.path.abspath(flags.load) if os.path.exists(flags.load) else flags.load
    return spec.Parent(checkpoint=load, step=flags.load_iters, preset=preset, moments=moments)


def _fill_in(flags: Namespace, checkpoint: Checkpoint | None) -> None:
    if checkpoint and flags.use_checkpoint_args:
        stored = checkpoint.description.training.get(MEGATRON_ARGS, {})
        if training := stored_training(checkpoint.description):
            steps = Schedule(training.recipe, training.basis).steps
            stored = {"seq_length": training.recipe.data.seq_length, "train_iters": steps}
        flags.seq_length = flags.seq_length or stored.get("seq_length")
        if flags.vocab_file:
            flags.tokenizer_type = flags.tokenizer_type or stored.get("tokenizer_type")
        if not flags.train_samples:
            flags.train_iters = flags.train_iters or stored.get("train_iters")
    if flags.eval_only and not flags.train_samples:
        flags.train_iters = flags.train_iters or flags.lr_warmup_iters + 1
    require(flags, "seq_length micro_batch_size lr", "to train")


def _compute(flags: Namespace, checkpoint: Checkpoint | None, ranks: int) -> spec.Compute:
    stored = checkpoint.description.layout if checkpoint and flags.use_checkpoint_args else Layout()
    asked = flags.tensor_model_parallel_size or stored.tp, flags.pipeline_model_parallel_size or stored.pp
    tp = min(asked[0], ranks)
    pp = min(asked[1], ranks // tp)
    if (tp, pp) != asked:
        warn(
            f"TP={asked[0]} PP={asked[1]} needs more than the {ranks} rank(s) started, so the run uses TP={tp} PP={pp}"
        )
    if ranks % (tp * pp):
        raise UserError(f"TP={tp} x PP={pp} does not divide the {ranks} ranks that were started. Change one of them.")
    return spec.Compute(
        tp=tp,
        pp=pp,
        micro_batch=flags.micro_batch_size,
        precision="bf16" if flags.bf16 else "fp32",
        kernels="transformer-engine" if flags.transformer_impl == "transformer_engine" else "auto",
        fp8="delayed" if flags.fp8_hybrid else None,
    )


def _with_recomputation(flags: Namespace, compute: spec.Compute, layers: int) -> spec.Compute:
    granularity = "selective" if flags.recompute_activations else flags.recompute_granularity
    if granularity != "full":
        note_no_effect(flags, "recompute_method", "only for --recompute_granularity full")
    if granularity == "selective" and flags.use_flash_attn:
        for name in ("recompute_granularity", "recompute_activations"):
            note_no_effect(flags, name, "fused attention keeps nothing that selective recomputation would drop")
        granularity = None
    by_block = granularity == "full" and flags.recompute_method == "block"
    if not by_block:
        note_no_effect(flags, "recompute_num_layers", "only for --recompute_method block")
    every = max(1, layers // compute.pp // (flags.recompute_num_layers or 1)) if by_block else 1
    return replace(compute, recompute=granularity or "none", recompute_every=every)


def _data_paths(flags: Namespace) -> tuple[DataPath, dict[Part, DataPath]]:
    refuse_together(flags, "data_path", "train_data_path valid_data_path test_data_path", "Split one, or name each")
    name = "train_data_path" if flags.train_data_path else "data_path"
    require(flags, name, "to train")
    held_out = {part: _data_path(flags, flag) for part, flag in _HELD_OUT_FLAGS.items() if getattr(flags, flag)}
    return _data_path(flags, name), held_out


def _data_path(flags: Namespace, name: str) -> DataPath:
    words = getattr(flags, name)
    if len(words) == 1:
        return DataPath({absolute_path(words[0], Path()): 1.0}, weighted=False)
    drawn: dict[str, float] = {}
    for index in range(0, len(words), 2):
        weight = parse_weight(words[index], f"--{name}")
        if index + 1 == len(words):
            raise UserError(f"--{name}: the weight {words[index]} has no prefix after it. Add one.")
        if weight:
            path = absolute_path(words[index + 1], Path())
            drawn[path] = drawn.get(path, 0.0) + weight
    if not drawn:
        raise UserError(f"--{name}: every weight is 0, so nothing would be drawn.")
    return DataPath(drawn, weighted=True)


def _data(flags: Namespace) -> spec.Data:
    if not flags.data_path:
        note_no_effect(flags, "split", "only for --data_path")
    return spec.Data(
        seq_length=flags.seq_length,
        seed=flags.seed,
        order="megatron",
        split=(flags.split or _DEFAULT_SPLIT).replace(" ", "") if flags.data_path else None,
        document_attention=flags.reset_attention_mask,
        reset_positions=flags.reset_position_ids,
        mask_eod_loss=flags.eod_mask_loss,
        skip_steps=tuple(flags.skip_iters or ()),
    )


def _optimizer(flags: Namespace, weight_decay: float) -> spec.Optimizer:
    if flags.use_flash_attn and flags.attention_dropout:
        note_no_effect(flags, "attention_dropout", "as in Megatron-LLM, --use_flash_attn leaves it out")
    return spec.Optimizer(
        beta1=flags.adam_beta1,
        beta2=flags.adam_beta2,
        epsilon=flags.adam_eps,
        clip=flags.clip_grad,
        weight_decay=weight_decay,
        average_over="micro_batches",
        freeze_layers=flags.freeze_layers,
        hidden_dropout=flags.hidden_dropout,
        attention_dropout=0.0 if flags.use_flash_attn else flags.attention_dropout,
    )


def _checkpoints(flags: Namespace, stretched: bool) -> spec.Checkpoints:
    allowed = ["all"] if flags.allow_changes == [] else list(flags.allow_changes or ())
    if flags.override_opt_param_scheduler:
        allowed += ["learning_rate", "optimizer.weight_decay"]
    if stretched:
        allowed.append("learning_rate")
    if not flags.save:
        note_no_effect(flags, "save_interval", "only with --save")
    return spec.Checkpoints(
        folder=os.path.abspath(flags.save) if flags.save else None,
        every=_steps(flags.save_interval) if flags.save else None,
        weights_only=flags.no_save_optim,
        allow_changes=tuple(allowed),
    )


def _log(flags: Namespace) -> spec.Log:
    folder = flags.tensorboard_dir or None
    if folder and flags.save and Path(folder).is_relative_to("/runs") and not os.path.isdir("/runs"):
        folder = os.path.join(flags.save, folder.lstrip("/"))
        warn(f"--tensorboard_dir {flags.tensorboard_dir} looks like the work of an empty variable. Logging to {folder}")
    if not flags.wandb_logger:
        for name in ("wandb_project", "wandb_entity", "wandb_id", "wandb_api_key"):
            note_no_effect(flags, name, "only with --wandb_logger")
    return spec.Log(
        every=f"{flags.log_interval} steps",
        tensorboard=folder,
        tensorboard_every=f"{flags.tensorboard_log_interval} steps",
        wandb_project=(flags.wandb_project or "megatron-lite") if flags.wandb_logger else None,
        wandb_entity=flags.wandb_entity,
        wandb_id=flags.wandb_id,
        weight_norm=flags.log_params_norm,
    )
