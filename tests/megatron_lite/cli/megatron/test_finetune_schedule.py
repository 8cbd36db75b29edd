"""Megatron's schedule flags, against its recorded tables and against its rules followed sample by sample."""

import json
import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron_lite.cli.megatron.finetune_flags import parse_flags
from megatron_lite.cli.megatron.finetune_schedule import schedules_from
from megatron_lite.recipe.spec import Data, Recipe
from megatron_lite.schedule import Schedule
from tests.support.paths import GOLDEN

TABLES = json.loads((GOLDEN / "megatron/lr_tables.json").read_text())


def schedule_of(*words):
    flags = parse_flags([str(word) for word in words])
    found = schedules_from(flags, flags.global_batch_size, None)
    length = f"{found.steps} steps"
    return Schedule(
        Recipe(length=length, data=Data(seq_length=8), batch=found.batch, learning_rate=found.learning_rate)
    )


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table["args"]["lr_decay_style"])
def test_rates_are_the_recorded_ones(table):
    schedule = schedule_of(*(f"--{name}={value}" for name, value in table["args"].items() if value is not None))
    expected = table["lr_after_n_updates"]
    assert [schedule.rate(step) for step in range(len(expected))] == pytest.approx(expected, rel=1e-9)


def rate_by_the_rules(style, samples, warmup, horizon):
    if warmup and samples <= warmup:
        return samples / warmup
    if style == "constant":
        return 1.0
    if samples > horizon:
        return 0.01
    if style == "inverse-square-root":
        return max(0.01, math.sqrt(max(warmup, 1) / max(samples, 1)))
    done = (samples - warmup) / (horizon - warmup)
    return 0.01 + 0.99 * (1 - done if style == "linear" else (1 + math.cos(math.pi * done)) / 2)


@given(
    style=st.sampled_from(["constant", "linear", "cosine", "inverse-square-root"]),
    first=st.integers(1, 6),
    increment=st.integers(1, 5),
    increments=st.integers(0, 5),
    ramp=st.integers(1, 200),
    beyond=st.integers(32, 200),
    warmup=st.integers(0, 100),
    horizon=st.integers(1, 400),
)
def test_a_ramp_counted_in_samples_follows_the_rules(
    style, first, increment, increments, ramp, beyond, warmup, horizon
):
    assume(warmup < horizon)
    final, total = first + increments * increment, ramp + beyond
    schedule = schedule_of(
        *("--rampup_batch_size", first, increment, ramp, "--global_batch_size", final, "--train_samples", total),
        *("--lr", 1, "--min_lr", 0.01, "--lr_decay_style", style),
        *("--lr_warmup_samples", warmup, "--lr_decay_samples", horizon),
    )
    samples, sizes, rates = 0, [], []
    while samples + (size := min(final, first + samples * increments // ramp * increment)) <= total:
        sizes.append(size)
        rates.append(rate_by_the_rules(style, samples, warmup, horizon))
        samples += size
    assert [schedule.batch_size(step) for step in range(schedule.steps)] == sizes
    assert [schedule.rate(step) for step in range(schedule.steps)] == pytest.approx(rates, rel=1e-9)
