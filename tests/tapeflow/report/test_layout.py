from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from tapeflow.report.layout import lay_out


@st.composite
def graphs(draw):
    names = [f"T{n}" for n in range(draw(st.integers(1, 10)))]
    return {name: sorted(draw(st.sets(st.sampled_from(names[:n]))) if n else ()) for n, name in enumerate(names)}


@given(graphs())
def test_cards_never_overlap_and_edges_run_down_between_them(parents):
    layout = lay_out(parents, card_width=100)
    width, height = layout.card_width, layout.card_height
    places = {task: (x, y) for task, x, y in layout.places}
    assert all(0 <= x <= layout.width - width and 0 <= y <= layout.height - height for x, y in places.values())
    assert all(abs(a[0] - b[0]) > width or abs(a[1] - b[1]) > height for a, b in combinations(places.values(), 2))
    assert sorted((edge.target, edge.source) for edge in layout.edges) == [(t, s) for t in parents for s in parents[t]]
    for edge in layout.edges:
        (source_x, source_y), (target_x, target_y) = places[edge.source], places[edge.target]
        assert edge.points[0] == (source_x + width // 2, source_y + height)
        assert edge.points[-1] == (target_x + width // 2, target_y)
        assert target_y > source_y
        for x, y in edge.points[1:-1]:
            assert not any(left <= x <= left + width and top <= y <= top + height for left, top in places.values())


def test_a_chain_is_straight_and_a_late_input_sits_beside_its_use():
    layout = lay_out({"A": [], "B": ["A"], "C": ["B"], "Late": [], "D": ["C", "Late"]}, card_width=100)
    places = {task: (x, y) for task, x, y in layout.places}
    assert places["A"][0] == places["B"][0] == places["C"][0]
    assert places["Late"][1] == places["C"][1]
