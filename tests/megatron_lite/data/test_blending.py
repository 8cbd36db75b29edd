import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data import blending
from megatron_lite.progress import Position
from tests.support.tokens import recorded

WEIGHTS = st.lists(st.floats(-4, 0).map(lambda power: 10**power), min_size=1, max_size=12)


def start(weights, position=None):
    return blending.with_weights(position or Position(), {str(number): weight for number, weight in enumerate(weights)})


def drift(position, count, megatron=False):
    """[slot, source]: how far each source is from its share."""
    samples, _ = blending.draw(position, count, megatron=megatron)
    taken = np.array([name for name, _ in samples])[:, None] == np.array(list(position.weights))
    return np.cumsum(taken - np.array(list(position.weights.values())), axis=0)


@pytest.mark.parametrize("case", recorded("megatron/blending.json"), ids=lambda case: str(case["weights"]))
def test_megatrons_blends(case):
    position = start(case["weights"])
    samples, _ = blending.draw(position, 120, megatron=True)
    theirs = [(str(source), at) for source, at in zip(case["dataset_index"], case["dataset_sample_index"], strict=True)]
    if case["weights"][0]:
        assert samples == theirs
    else:  # Megatron gives a weight of 0 in first place one draw.
        theirs.remove(("0", 0))
        assert sorted(samples[:119]) == sorted(theirs)
    for name, share in position.weights.items():
        asked = [blending.megatron_request(samples, share) for samples in (1000, 24, 8)]
        assert asked == case["samples_requested_per_dataset_for_1000_24_8"][int(name)]


@settings(max_examples=40)
@given(WEIGHTS, st.integers(0, 10**10))
def test_counts_stay_near_their_shares_over_any_stretch(weights, first):
    position = blending.skip(start(weights), first, megatron=False)
    for name, share in position.weights.items():
        assert abs(position.cursors.get(name, 0) - share * first) < 1.5
    assert np.ptp(drift(position, 3000), axis=0).max() < 2.5


@pytest.mark.parametrize("weights", [[200] + [1] * 199, np.geomspace(1, 1e4, 200).tolist()])
def test_many_sources(weights):
    assert np.ptp(drift(start(weights), 10000), axis=0).max() <= 2


def test_a_tiny_weight_is_drawn_and_a_zero_is_not():
    cursors = blending.skip(start([0, 1e-9, 1]), 10**10, megatron=False).cursors
    assert cursors == {"1": 10, "2": 10**10 - 10}


@settings(max_examples=40)
@given(WEIGHTS, st.lists(st.integers(0, 50), max_size=5), st.booleans())
def test_the_stream_does_not_depend_on_how_it_is_cut(weights, sizes, megatron):
    whole, end = blending.draw(start(weights), sum(sizes), megatron=megatron)
    position, pieces = start(weights), []
    for size in sizes:
        samples, position = blending.draw(start(weights, position), size, megatron=megatron)
        pieces += samples
    assert (pieces, position) == (whole, end)
    assert blending.skip(start(weights), sum(sizes), megatron=megatron) == end


@pytest.mark.parametrize("megatron", [False, True])
def test_remainders_are_carried_through_changes_of_the_mix(megatron):
    """The first source is owed a fifth of a sample in each stage, which rounds to nothing."""
    random, position, wanted = np.random.default_rng(0), Position(), np.zeros(6)
    for _ in range(300):
        weights = np.array([0.01, *(0.99 * random.dirichlet(np.ones(5)))])
        position = blending.skip(start(weights.tolist(), position), 20, megatron=megatron)
        wanted += 20 * weights
        assert np.abs([position.cursors.get(str(number), 0) for number in range(6)] - wanted).max() < 2
