import os
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

from runtime.cli import main
from runtime.hloc import extract_directory, match_pairs, read_features
from runtime.pairs import read_pairs
from tests.helpers.commands import write_images
from tests.helpers.images import get_matcher, load_scenes, load_small_pair, rotate_image


def extract_and_match(pair_list, *extraction_arguments):
    Path("pairs.txt").write_text(pair_list, encoding="utf-8")
    main(["extract", "images", "--out", "f.h5", "--backend", "cpu", *extraction_arguments])
    return main(["pairs", "f.h5", "pairs.txt", "--out", "m.h5", "--backend", "cpu"])


def read_match_indices(group_name):
    with h5py.File("m.h5") as file:
        match_indices = file[group_name]["matches0"][()]
        assert ((file[group_name]["matching_scores0"][()] != 0) == (match_indices >= 0)).all()
    return np.column_stack([np.flatnonzero(match_indices >= 0), match_indices[match_indices >= 0]])


@pytest.mark.parametrize("model", ["fast", "accurate"])
def test_file_has_hlocs_layout_and_uses_the_features_model(model):
    assert extract_and_match("a.png db/b.png", "--model", model) == 0
    expected = get_matcher(model).match(read_features("f.h5", "a.png"), read_features("f.h5", "db/b.png"))
    assert len(expected) > 50
    np.testing.assert_array_equal(read_match_indices("a.png/db-b.png"), expected.indices[~expected.is_overlay])


def test_unusual_names_and_self_pairs_are_matched():
    write_images("images", dict(zip(["#1.png", "db/<b> é.PNG"], load_small_pair(), strict=True)))
    assert extract_and_match('#1.png "db/<b> é.PNG"\na.png a.png') == 0
    assert len(read_match_indices("#1.png/db-<b> é.PNG")) > 50 and len(read_match_indices("a.png/a.png")) > 50


def test_names_that_hloc_cannot_distinguish_are_rejected(capsys):
    write_images("images", {"db-b.png": load_small_pair()[0]})
    assert extract_and_match("a.png db/b.png\na.png db-b.png") == 2
    assert "as 'db-b.png'; rename one" in capsys.readouterr().err and not os.path.exists("m.h5")


def test_pairs_are_matched_again_only_when_their_features_change(matcher, caplog):
    Path("pairs.txt").write_text("a.png z.png")
    for name, max_keypoints in ("few.h5", 50), ("more.h5", 99):
        extract_directory(get_matcher("fast", max_keypoints), "images", name)
        assert [match_pairs(matcher, name, "pairs.txt", "m.h5")[1] for _ in range(2)] == [1, 0]
    assert caplog.text.count("replacing the matches of 1 pairs") == 1


def test_matches_on_an_overlay_are_omitted():
    for index, scene in enumerate(load_scenes()[:2]):
        scene[:40, :420] = 0
        cv2.putText(scene, "2026-03-14 09:26:05 CAM 01", (12, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
        write_images("images", {f"{index}.png": scene})
    extract_and_match("0.png 1.png")
    assert len(get_matcher().match("images/0.png", "images/1.png")) > 50
    assert len(read_match_indices("0.png/1.png")) < 15


def test_retrieval_pairs_each_image_with_its_other_view():
    scenes = load_scenes((320, 240))[:4]
    for index, scene in enumerate(scenes):
        write_images("scenes", {f"{index}a.png": scene, f"{index}b.png": rotate_image(scene, 20, 1.1)[0]})
    main(["extract", "scenes", "--out", "f.h5", "-k", "300"])
    assert main(["pairs", "f.h5", "--retrieval", "1", "--out", "m.h5", "--out-pairs", "pairs.txt"]) == 0
    pairs = read_pairs(Path("pairs.txt"), os.listdir("scenes"))
    assert pairs == [(f"{index}a.png", f"{index}b.png") for index in range(4)]
    assert all(len(read_match_indices("/".join(pair))) > 30 for pair in pairs)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["f.h5", "--out", "m.h5"], "either PAIRS.txt or --retrieval"),
        (["f.h5", "pairs.txt", "--retrieval", "2", "--out", "m.h5"], "either PAIRS.txt or --retrieval"),
        (["f.h5", "pairs.txt", "--out", "f.h5"], "would overwrite the input f.h5"),
        (["f.h5", "pairs.txt", "--out", os.devnull], "must be a regular file"),
        (["m.h5", "pairs.txt", "--out", "new.h5"], "contains no features"),
        (["absent.h5", "pairs.txt", "--out", "m.h5"], "No such file"),
    ],
)
def test_invalid_arguments_are_rejected(capsys, arguments, expected_message):
    extract_and_match("a.png z.png", "-k", "20")
    assert main(["pairs", *arguments]) == 2 and expected_message in capsys.readouterr().err


def test_verifier_requires_stored_frames(capsys):
    extract_and_match("a.png db/b.png", "--model", "spectral", "-k", "20")
    assert main(["pairs", "f.h5", "pairs.txt", "--out", "verified.h5", "--verify"]) == 2
    assert "--include-frame" in capsys.readouterr().err
    main(["extract", "images", "--out", "frames.h5", "--model", "spectral", "-k", "20", "--include-frame"])
    assert main(["pairs", "frames.h5", "pairs.txt", "--out", "verified.h5", "--verify"]) == 0
