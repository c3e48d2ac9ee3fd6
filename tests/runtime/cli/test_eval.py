"""`rfmatch eval`."""

import shutil

import cv2
import numpy as np
import pytest

from runtime.bundle import MODELS_DIRECTORY
from tests.helpers.datasets import write_brown, write_posed, write_registered, write_sequence
from tests.helpers.images import load_scenes
from tests.helpers.reports import run_command, run_json_report


def test_reads_all_three_layouts(tmp_path):
    directories = [write(tmp_path / write.__name__) for write in (write_sequence, write_registered, write_posed)]
    rows = run_json_report(tmp_path, "eval", *directories, "--max-side", 300, "--plot", tmp_path / "plot.png")
    assert [row["method"] for row in rows] == ["fast", "orb", "sift"] * 3
    assert cv2.imread(str(tmp_path / "plot.png")).std() > 0
    for row in rows[::3]:
        assert row["correct"] > 200
        assert row["precision"] > 0.9
        assert row.get("auc@5px", row.get("auc@20deg")) > 0.7


def test_wrong_ground_truth_scores_zero(tmp_path):
    directory = write_sequence(tmp_path / "data")
    for path in directory.rglob("H_*"):
        np.savetxt(path, np.linalg.inv(np.loadtxt(path)))
    [row] = run_json_report(tmp_path, "eval", directory, "--peers")
    assert row["precision"] < 0.05
    assert row["auc@5px"] == 0


@pytest.mark.parametrize(("measure", "column"), [("match-score", "match score"), ("repeatability", "repeatability")])
def test_paper_metrics(tmp_path, measure, column):
    directory = write_sequence(tmp_path / "data")
    model_row, baseline_row = run_json_report(tmp_path, "eval", directory, "--measure", measure, "-k", 200)
    assert 0.5 < model_row[column] <= 1
    assert 0.3 < baseline_row[column] <= 1


def test_repeatability_grows_with_threshold(tmp_path):
    arguments = ("eval", write_sequence(tmp_path / "data"), "--measure", "repeatability", "--models", "fast", "--peers")
    [strict], [lenient] = (run_json_report(tmp_path, *arguments, "--threshold", pixels) for pixels in (0.5, 5))
    assert lenient["repeatability"] > strict["repeatability"] + 0.1


@pytest.mark.parametrize("write_dataset", [write_registered, write_brown])
def test_fpr95(tmp_path, write_dataset):
    model_row, sift_row = run_json_report(tmp_path, "eval", write_dataset(tmp_path / "data"), "--measure", "fpr95")
    assert model_row["fpr95"] < 10
    assert sift_row["fpr95"] < 20


def test_max_side_above_the_matcher_default_is_honored(tmp_path):
    """Only the full resolution separates the corners of this fine texture."""
    (tmp_path / "data").mkdir()
    image = np.full((200, 4000), 128, np.uint8)
    image[60:140, 2000:2080] = cv2.resize(load_scenes()[0], (80, 80), interpolation=cv2.INTER_AREA)
    for name in "1.png", "2.png":
        cv2.imwrite(str(tmp_path / "data" / name), image)
    np.savetxt(tmp_path / "data/H_1_2", np.eye(3))
    arguments = ("eval", tmp_path / "data", "--peers", "--max-side")
    [downscaled], [full] = (run_json_report(tmp_path, *arguments, side) for side in (1280, 4000))
    assert full["correct"] > 3 * downscaled["correct"]


def test_bundle_with_a_pretrained_or_baseline_name_has_its_own_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "fast", "orb":
        shutil.copytree(MODELS_DIRECTORY / "fast", name)
    directory = write_sequence(tmp_path / "data")
    rows = run_json_report(tmp_path, "eval", directory, "--models", "fast", "./fast", "orb", "--peers", "orb")
    assert [row["method"] for row in rows] == ["fast", "./fast", "./orb", "orb"]
    assert rows[0]["correct"] == rows[2]["correct"] > rows[3]["correct"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "contains no sequences"),
        (["--threshold", 5], "--threshold does not apply to --measure matching"),
        (["--measure", "fpr95", "-k", 10], "--max-keypoints does not apply"),
        (["--measure", "repeatability", "--threshold", 0], "--threshold must be a positive number"),
        (["--plot", "plot.txt"], "--plot must end with"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, capsys, arguments, expected_message):
    assert run_command("eval", tmp_path, *arguments) == 2
    assert expected_message in capsys.readouterr().err
