import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tapeflow.backends.demand import Demand
from tapeflow.backends.slurm import sbatch_arguments

RESUMING = Demand("slurm", True, None, None, None, 0, 300, 0, True, False, None, "", ())


def arguments(**changes) -> list[str]:
    return sbatch_arguments("T/R", "token", "/100%/1", "/T/R", [], msgspec.structs.replace(RESUMING, **changes), [])


@given(st.integers(1, 10**6), st.integers(1, 10**4))
def test_a_task_that_resumes_is_gone_before_slurms_limit(time, grace):
    given = arguments(time=time, grace=grace)
    (minutes,) = (int(flag.removeprefix("--time=")) for flag in given if flag.startswith("--time="))
    stop_after, to_save = map(int, given[-2:])
    assert time / 2 <= stop_after <= time <= minutes * 60
    assert to_save > 0 and stop_after + to_save <= minutes * 60 - 10


def test_a_partitions_limit_is_announced_by_slurm():
    assert "--signal=B:USR1@330" in arguments()


def test_a_percent_sign_in_the_path_is_no_pattern():
    assert "--output=/100%%/1.log" in arguments()


def test_a_users_dependency_holds_beside_ours():
    for flags in (("--dependency=afterok:7",), ("-d", "afterok:7")):
        demand = msgspec.structs.replace(RESUMING, sbatch_flags=flags)
        given = sbatch_arguments("T/R", "token", "/1", "/T/R", [], demand, ["afterok:9"])
        assert [flag for flag in given if flag.startswith("--dependency")][-1] == "--dependency=afterok:7,afterok:9"
