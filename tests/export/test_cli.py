import shutil

import pytest

from export.cli import main
from runtime.bundle import MODELS_DIRECTORY


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["fast", "--out", "new", "--size", "640x480"], "--size applies only to --onnx"),
        (["fast", "--check", "--name", "mine"], "--name applies only to --out"),
        (["fast", "--out", "new", "--name", " "], "name must be printable and not blank"),
        (["fast", "--onnx", "new", "--size", "8x480"], "size must be at least 9x9"),
        (["fast", "--onnx", "new", "--size", "10x10"], "max_keypoints must be 1 to 100"),
        (["missing", "--onnx", "new"], "neither a pretrained model"),
        (["fast", "--out", "."], "is not just a bundle"),
        (["fast", "--out", "bundle/manifest.json"], "is not just a bundle"),
        (["bundle", "--out", "bundle"], "would overwrite the input"),
        (["bundle", "--onnx", "bundle/descriptor.fp32.onnx"], "would overwrite the input"),
        (["bundle", "--onnx", "bundle"], "it is a directory"),
    ],
)
def test_bad_arguments_get_one_line_and_change_no_file(arguments, expected_message, tmp_path, monkeypatch, capsys):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    shutil.copytree(MODELS_DIRECTORY / "fast", tmp_path / "bundle")
    monkeypatch.chdir(tmp_path)
    expected_files = read_files()
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert read_files() == expected_files


def test_a_bundle_with_a_users_file_is_not_replaced(tmp_path, capsys):
    directory = shutil.copytree(MODELS_DIRECTORY / "fast", tmp_path / "bundle")
    (directory / "notes.txt").write_text("mine")
    assert main(["fast", "--out", str(directory)]) == 2
    assert "is not just a bundle" in capsys.readouterr().err
    assert (directory / "notes.txt").exists()


def test_time_reports_both_sides_of_extract_and_match(capsys):
    assert main(["fast", "--time", "--backend", "cpu", "--threads", "1"]) == 0
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0].strip() for row in rows] == ["extract", "match"]
    for _, served, eager, speedup in rows:
        assert float(speedup.strip(" x")) == pytest.approx(float(eager) / float(served), rel=0.05)
