import json

import numpy as np
import pytest

from runtime import samples
from runtime.cli import main
from runtime.images import read_image
from tests.helpers.commands import write_images
from tests.helpers.images import load_small_pair, load_stereo_pair


@pytest.fixture(autouse=True)
def isolated_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(".", dict(zip(["a.png", "b.png"], load_small_pair(), strict=True)))


def run_match(capsys, *arguments):
    assert main(["match", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_json_and_plot(capsys):
    result = run_match(capsys, samples.LEFT, samples.RIGHT, "--plot", "new/out.PNG")
    assert result["count"] == len(result["points0"]) == len(result["homography"]["inliers"]) > 400
    assert result["keypoints"] == [1024, 1024]
    assert read_image("new/out.PNG").shape == (500, 1482, 3)


def test_one_mask_applies_to_both_images_and_two_to_one_each(capsys):
    rows, columns = np.indices((151, 223))
    write_images(".", {"right.png": np.uint8(columns >= 100), "bottom.png": np.uint8(rows >= 70)})
    result = run_match(capsys, "--mask", "right.png", "a.png", "b.png")
    assert np.min([result["points0"], result["points1"]], axis=1)[:, 0].min() > 98
    result = run_match(capsys, "a.png", "b.png", "--mask", "right.png", "--mask", "bottom.png")
    assert np.min(result["points0"], axis=0)[0] > 99 and np.min(result["points1"], axis=0)[1] > 68


def test_crop_is_found_in_a_downscaled_image(capsys):
    scene = load_stereo_pair((741, 500))[0]
    write_images(".", {"scene.png": scene, "crop.png": scene[200:330, 300:430]})
    result = run_match(capsys, "crop.png", "scene.png", "--max-side", 200)
    assert np.array(result["homography"]["matrix"]) @ [65, 65, 1] == pytest.approx([365, 265, 1], rel=0.05)
    assert (np.max(result["indices"], axis=0) < result["keypoints"]).all()


@pytest.mark.parametrize(("model", "map_count"), [("fast", 1), ("rfnet", 3)])
def test_maps_add_a_row_for_each_detector_output(model, map_count):
    assert main(["match", "a.png", "b.png", "--model", model, "-k", "32", "--plot", "out.png", "--maps"]) == 0
    panels = read_image("out.png").reshape(1 + map_count, 151, 2, 223, 3)
    assert (panels[:, 30:].std(axis=(1, 3)).max(axis=-1) > 5).all()
