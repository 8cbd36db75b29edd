from tools.fuzz_parser import fuzz


def test_damaged_workflows_get_clean_answers(tmp_path):
    counts = fuzz(runs=1500, seed=1, folder=tmp_path)
    assert counts["failed"] == 0
    assert min(counts["accepted"], counts["refused"]) > 200
