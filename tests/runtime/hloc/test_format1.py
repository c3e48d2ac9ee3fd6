"""The HDF5 files of release 0.1.0."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from runtime import InputError
from runtime.hloc import extract_directory, match_pairs, read_features
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.helpers.commands import write_images
from tests.helpers.images import get_matcher, load_scenes


@pytest.fixture(autouse=True)
def stored_files(image_directory):
    for name in "features.h5", "matches.h5":
        shutil.copyfile(FORMAT_1_DIRECTORY / name, name)
    shutil.copytree(FORMAT_1_DIRECTORY / "images", "stored_images", copy_function=shutil.copyfile)


def test_every_stored_dataset_is_read():
    features = read_features("features.h5", "left.png")
    with h5py.File("features.h5") as file:
        for name, dataset in file["left.png"].items():
            np.testing.assert_array_equal(getattr(features, name), dataset[()].T if name == "descriptors" else dataset)
        assert len(file["left.png"]) == 7 and (features.model, features.weights) == ("accurate", file.attrs["weights"])


def test_files_resume_and_keep_their_content():
    matcher = get_matcher("accurate", 64)
    before = read_features("features.h5", "left.png")
    shutil.copy("stored_images/right.png", "stored_images/new.png")
    assert extract_directory(matcher, "stored_images", "features.h5") == []
    np.testing.assert_array_equal(read_features("features.h5", "left.png").frame, before.frame)

    Path("pairs.txt").write_text("left.png right.png\nleft.png new.png")
    assert match_pairs(matcher, "features.h5", "pairs.txt", "matches.h5")[1] == 1
    with h5py.File("matches.h5") as actual, h5py.File(FORMAT_1_DIRECTORY / "matches.h5") as expected:
        np.testing.assert_array_equal(actual["left.png/right.png/matches0"], expected["left.png/right.png/matches0"])
        assert (actual["left.png/new.png/matches0"][()] >= 0).sum() > 10


def test_different_image_does_not_replace_a_stored_one():
    write_images("query", {"left.png": load_scenes((160, 108))[1]})
    with pytest.raises(InputError, match=r"different image named 'left\.png'"):
        extract_directory(get_matcher("accurate", 64), "query", "features.h5")


def test_later_format_is_rejected():
    with h5py.File("features.h5", "r+") as file:
        file.attrs["format"] = "2"
    with pytest.raises(InputError, match="'format' is '2', expected '1'"):
        read_features("features.h5", "left.png")
