"""Each example, on real photos."""

import json
import runpy
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from runtime import images, samples
from tests.helpers.images import rotate_image


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))
        return capsys.readouterr().out

    return run


def test_find_object(run_example, tmp_path):
    cv2.imwrite(
        str(tmp_path / "object.png"),
        cv2.resize(np.rot90(images.read_image(samples.LEFT)[150:350, 300:500]), (400, 400)),
    )
    outline = json.loads(run_example("find_object.py", "object.png", samples.LEFT, "found.png"))
    np.testing.assert_allclose(outline, [[500, 150], [500, 350], [300, 350], [300, 150]], atol=2)


def test_register_infrared_with_inverted_contrast(run_example, tmp_path):
    cv2.imwrite(str(tmp_path / "infrared.png"), rotate_image(255 - images.to_grey(samples.LEFT), 6, 1.1)[0])
    run_example("register_infrared.py", samples.LEFT, "infrared.png", "overlay.png")
    visible, _, infrared = images.read_image(tmp_path / "overlay.png")[100:400, 150:600].reshape(-1, 3).T
    assert np.corrcoef(visible, infrared)[0, 1] < -0.98


def test_replace_orb(run_example):
    assert int(run_example("replace_orb.py", samples.LEFT, samples.RIGHT, "matches.png").split()[0]) > 400


def test_stereo_depth(run_example):
    fields = run_example("stereo_depth.py", samples.LEFT, samples.RIGHT, 995, 0.193).split()
    assert int(fields[0]) > 400
    assert 3 < float(fields[-2]) < 6
