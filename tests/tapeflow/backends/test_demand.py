import pytest

from tapeflow.backends.demand import parse_memory, parse_time, read_demands
from tapeflow.errors import TapeflowError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 5400), ("2:30", 150), ("01:02:03", 3723), ("2-3", 183_600), ("1-0:30", 88_200), ("1-0:0:5", 86_405)],
        *[("90s", 90), ("1.5h", 5400), ("1h 30m", 5400), ("2d", 172_800)],
    ],
)
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(("text", "mib"), [("64000", 64000), ("4G", 4096), ("4gb", 4096), ("1.5 GiB", 1536), ("0", 0)])
def test_memory(text, mib):
    assert parse_memory(text) == mib * 2**20


def read(live, header, more=""):
    graph = live(f"{more}\ntask T :: {header} {{}}").graph()
    demands, warnings = read_demands(graph.workflow, graph.nodes)
    return demands[graph.nodes[0]], [warning.render() for warning in warnings]


def test_all_mistakes_are_reported_at_once_with_their_place(live):
    with pytest.raises(TapeflowError) as raised:
        read(live, '.gpus=two .cpus=0 .mem=much .time=soon .retries=-1 .resume=maybe .sbatch_flags="--array=1-3"')
    text = raised.value.render()
    assert text.count("workflow.tape:2:") == 7 and ".gpus is 'two', but must be a whole number" in text


@pytest.mark.parametrize(("flags", "why"), [("-o my.log", "logs go"), ("--exclusive --requeue", ".resume decides")])
def test_a_flag_that_the_engine_would_override_is_refused(live, flags, why):
    with pytest.raises(TapeflowError) as raised:
        read(live, f'.submitter=slurm .sbatch_flags="{flags}"')
    assert why in raised.value.render()


def test_an_empty_value_is_no_value(live):
    demand, warnings = read(live, '.gpus="" .mem="" .time="" .partition=""')
    assert (demand.declared, demand.time, warnings) == (False, 0, [])


@pytest.mark.parametrize(
    ("header", "warning"),
    [
        (".gpu=1", "Did you mean .gpus?"),
        (".partition=long", ".partition has no effect"),
        (".nodes=2", ".nodes has no effect"),
        ('.submitter=slurm .gpus=2 .gres="gpu:a100:4"', ".gpus has no effect"),
    ],
)
def test_no_setting_is_silently_ignored(live, header, warning):
    (said,) = read(live, header)[1]
    assert warning in said


def test_what_a_submitter_uses_is_left_to_it(live):
    submitter = "submitter far :: mem { action run { submit -m $mem -t ${time:-} } }"
    demand, _ = read(live, ".submitter=far .mem=plenty .time=noon .gpus=1", submitter)
    assert (demand.memory, demand.time, demand.gpus) == (None, 0, 1)
