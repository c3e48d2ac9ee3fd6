import runpy
import sys
from pathlib import Path

import numpy as np

from export.cli import main
from runtime import Matcher
from runtime.core.geometry import warp_points
from tests.helpers.images import rotate_image


def test_a_custom_descriptor_is_exported_checked_and_served(photo, tmp_path, monkeypatch, capsys):
    directory = tmp_path / "bundle"
    monkeypatch.setattr(sys, "argv", ["custom_descriptor.py", str(directory)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_descriptor.py"))
    assert int(capsys.readouterr().out.split()[0]) > 200

    matcher = Matcher(directory, "cpu")
    features = matcher.extract(photo)
    assert (features.model, features.descriptors.shape) == ("my-descriptor", (1024, 64))
    rotated, homography = rotate_image(photo, 3)
    matches = matcher.match(features, rotated)
    errors = np.linalg.norm(warp_points(matches.points0, homography) - matches.points1, axis=1)
    assert len(matches) > 400
    assert (errors < 3).mean() > 0.9

    assert main([str(directory), "--check"]) == 2  # the bundle does not hold the network's class
    assert "check_parity" in capsys.readouterr().err
