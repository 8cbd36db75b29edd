"""A recipe's schedule together with its mixes' weights. Both can depend on the sources' sizes."""

from collections.abc import Mapping
from typing import NamedTuple

from megatron_lite.data.mixes import stage_weights
from megatron_lite.recipe.spec import Recipe
from megatron_lite.schedule import Basis, Schedule


class Timeline(NamedTuple):
    basis: Basis
    schedule: Schedule
    # The clock at which each mix starts, and its weights.
    mixes: list[tuple[int, dict[str, float]]]


def lay_out(
    recipe: Recipe, samples: Mapping[str, float], parameters: int | None, parent_rate: float | None
) -> Timeline:
    """`samples` is the size of each source that is drawn."""
    weights = [stage_weights(stage, recipe.sources, samples.__getitem__) for stage in recipe.mix]
    basis = Basis(parameters, int(sum(samples[name] for name in weights[0])), parent_rate)
    schedule = Schedule(recipe, basis)
    return Timeline(
        basis, schedule, [(start, mix) for (start, _), mix in zip(schedule.mix_stages, weights, strict=True)]
    )
