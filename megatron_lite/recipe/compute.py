"""The part of a recipe that a training step needs."""

from megatron_lite.recipe.spec import Recipe
from megatron_lite.settings import StepSettings, TensorRole

_ROLES: dict[str, TensorRole] = {
    "matrices": "matrix",
    "embedding": "embedding",
    "head": "head",
    "norms": "norm",
    "biases": "bias",
}


def step_settings(recipe: Recipe, eod_token: int | None = None) -> StepSettings:
    optimizer, compute = recipe.optimizer, recipe.compute
    return StepSettings(
        micro_batch_size=compute.micro_batch,
        precision=compute.precision,
        seed=recipe.seed,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        epsilon=optimizer.epsilon,
        weight_decay=optimizer.weight_decay,
        no_decay=tuple(role for name, role in _ROLES.items() if name not in optimizer.decay),
        frozen=("matrix", "norm", "bias") if optimizer.freeze_layers else (),
        clip=optimizer.clip,
        ema_decay=optimizer.ema,
        z_loss=optimizer.z_loss,
        average_over=optimizer.average_over,
        hidden_dropout=optimizer.hidden_dropout,
        attention_dropout=optimizer.attention_dropout,
        eod_token=eod_token,
        document_attention=recipe.data.document_attention,
        reset_positions=recipe.data.reset_positions,
        recompute=compute.recompute,
        recompute_every=compute.recompute_every,
        kernels=compute.kernels,
        fp8=compute.fp8,
        compile=compute.compile,
    )
