"""The package on Arm processors that QEMU emulates, against the PyTorch reference.

`check_aarch64` in .ci/checks.sh installs the interpreter that RFMATCH_AARCH64_PYTHON names.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from export.parity import MAX_IMAGE_SIDE, MAX_KEYPOINTS, ParityCheck
from runtime import KeyframeIndex, Tracker, samples
from runtime.backends.cpu.artifacts import COMPILER_DIRECTORY, SOURCE_ROOT
from runtime.evaluation.parity import compare_features, compare_matches
from runtime.images import downscale_image, to_grey
from tests.helpers.images import get_matcher, rotate_image
from train.checkpoint import Checkpoint
from train.reference import Reference

SYSTEM_ROOT = "/usr/aarch64-linux-gnu"
GUEST_SCRIPT = """
import pickle, sys
import numpy as np
import runtime
from runtime.backends.cpu.loader import load_core

path, max_keypoints = sys.argv[1:]
image0, image1, rotated = np.load(path)
results = {"target": load_core().target.name}
for model in ("accurate", "fast"):
    matcher = runtime.Matcher(model, "cpu", int(max_keypoints), threads=2)
    features = matcher.extract_batch([image0, image1])
    results[model] = features[0], matcher.match(*features)
tracker = runtime.Tracker(matcher)
results["tracks"] = [tracker.update(image).matches for image in (image0, rotated)][1]
index = runtime.KeyframeIndex(matcher)
index.add("right", features[1])
results["place"] = index.query(features[0])[0].matches
pickle.dump(results, sys.stdout.buffer)
"""

pytestmark = pytest.mark.skipif("RFMATCH_AARCH64_PYTHON" not in os.environ, reason="RFMATCH_AARCH64_PYTHON is not set")


@cache
def compute_reference(model):
    check = ParityCheck(model)
    reference = replace(Reference.from_model(Checkpoint.open(model).create_model()), config=check.bundle.config)
    with torch.no_grad():
        return check.features[0], reference.match(*check.features)


@pytest.mark.parametrize(("cpu", "target"), [("cortex-a76", "aarch64_dotprod"), ("cortex-a72", "aarch64_portable")])
def test_arm_target_is_selected_and_agrees_with_reference(tmp_path, cpu, target):
    subprocess.run([sys.executable, COMPILER_DIRECTORY, "--target", target], check=True)
    image0, image1 = (downscale_image(to_grey(path), MAX_IMAGE_SIDE) for path in (samples.LEFT, samples.RIGHT))
    rotated, _ = rotate_image(image0, 5)
    np.save(tmp_path / "images.npy", [image0, image1, rotated])
    guest = ["qemu-aarch64-static", "-L", SYSTEM_ROOT, "-cpu", cpu, os.environ["RFMATCH_AARCH64_PYTHON"]]
    command = [*guest, "-c", GUEST_SCRIPT, tmp_path / "images.npy", str(MAX_KEYPOINTS)]
    results = pickle.loads(subprocess.run(command, cwd=SOURCE_ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert results["target"] == target

    comparisons = []
    for model in ("fast", "accurate"):
        features, matches = results[model]
        expected_features, expected_matches = compute_reference(model)
        comparisons += compare_features(model, features, expected_features, "int8")
        comparisons.append(compare_matches(model, matches, expected_matches, "int8"))

    # The tracker and the index have no PyTorch reference, so they are compared with this machine's.
    matcher = get_matcher("fast", MAX_KEYPOINTS)
    tracker = Tracker(matcher)
    tracker.update(image0)
    comparisons.append(compare_matches("tracks", results["tracks"], tracker.update(rotated).matches, "int8"))
    index = KeyframeIndex(matcher)
    index.add("right", matcher.extract(image1))
    [expected_place] = index.query(matcher.extract(image0))
    comparisons.append(compare_matches("place", results["place"], expected_place.matches, "int8"))
    assert [comparison for comparison in comparisons if not comparison.passed] == []
