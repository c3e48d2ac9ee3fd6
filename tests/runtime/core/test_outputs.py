import os
from pathlib import Path

import pytest

from runtime import InputError
from runtime.core.outputs import validate_outputs


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for name in "data/a.png", "data/report.json", "old.png":
        Path(name).touch()
    os.symlink("data/a.png", "symlink.png")
    os.link("data/a.png", "hardlink.png")


@pytest.mark.parametrize("output", ["data/a.png", "data/../data/a.png", "symlink.png", "hardlink.png"])
def test_input_is_rejected_under_any_name(output):
    with pytest.raises(InputError, match=r"--out .* would overwrite the input data/a\.png"):
        validate_outputs({"--out": output}, [None, "data/a.png"])


@pytest.mark.parametrize(
    ("outputs", "expected_message"),
    [
        ({"--out": "data/a.png"}, "would overwrite the input data"),
        ({"--out": "new.avi", "--video": "./new.avi"}, "--out and --video both name"),
        ({"--out": "data"}, "it is a directory"),
        ({"--out": "old.png/new/out.csv"}, r"old\.png is not a directory"),
    ],
)
def test_invalid_outputs_are_rejected(outputs, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_outputs(outputs, ["data"])


def test_valid_outputs_are_accepted_and_not_created():
    paths = ["old.png", "new/out.png", "data/new.png", "data/report.json", os.devnull, os.devnull, None]
    validate_outputs({f"--out{index}": path for index, path in enumerate(paths)}, ["data"])
    assert not os.path.exists("new")
