"""`rfmatch bench`. No test here depends on a measured time."""

import json

import pytest

from tests.helpers.reports import run_command, run_json_report

ARGUMENTS = ("bench", "--sizes", "96x64", "-k", 50, "--threads", 1, "--frames", 3, "--peers", "orb")


def test_report_has_times_stages_and_cold_starts(tmp_path):
    report = run_json_report(tmp_path, *ARGUMENTS, "--stages", "--idle", 1)
    model_run, orb_run = report["runs"]
    assert (model_run["method"], orb_run["method"]) == ("fast", "orb")
    assert model_run["keypoints"] == 50
    assert model_run["ms"]["extract"].keys() == {"median", "p95", "p99"}
    assert len(model_run["stages"]) > 2
    assert "processor" in report["hardware"]
    assert len(report["cold_starts"]) == 2


@pytest.mark.parametrize(("baseline_ms", "expected_status"), [(1e9, 0), (1e-9, 1)])
def test_baseline_sets_the_exit_status(tmp_path, capsys, baseline_ms, expected_status):
    times = {call: {"median": baseline_ms} for call in ("extract", "match")}
    run = {"label": "fast (cpu, int8)", "size": "96x64", "max_keypoints": 50, "threads": 1, "ms": times}
    (tmp_path / "baseline.json").write_text(json.dumps({"runs": [run]}))
    arguments = (*ARGUMENTS, "--backend", "cpu", "--no-cold-start", "--baseline", tmp_path / "baseline.json")
    assert run_command(*arguments) == expected_status
    assert capsys.readouterr().out.count("regression: fast") == 2 * expected_status
    assert run_command(*arguments, "-k", 51) == 2
    assert "has no run of fast" in capsys.readouterr().err


def test_invalid_baseline_is_rejected(tmp_path, capsys):
    (tmp_path / "baseline.json").write_text("[]")
    assert run_command("bench", "--baseline", tmp_path / "baseline.json") == 2
    assert "not written by rfmatch bench" in capsys.readouterr().err
    assert run_command("bench", "--tolerance", 0.5) == 2
    assert "--tolerance requires --baseline" in capsys.readouterr().err


def test_xfeat_weights_add_a_baseline(tmp_path):
    import torch
    from kornia.feature import XFeatModel

    torch.save(XFeatModel().state_dict(), tmp_path / "random.pt")
    report = run_json_report(tmp_path, *ARGUMENTS, "--xfeat", tmp_path / "random.pt", "--no-cold-start")
    assert [run["method"] for run in report["runs"]] == ["fast", "orb", "xfeat"]
