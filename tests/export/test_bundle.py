import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load
from torch import nn

from export import calibration, vocabulary
from export.bundle import export_bundle, export_checkpoint
from export.cli import main
from export.custom import create_custom_model
from export.graphs.networks import export_network
from runtime import Matcher, ModelError
from runtime.bundle import MODELS_DIRECTORY, WEIGHTS_FILE, Bundle, compute_sha256
from tests.export.helpers import create_parity_check, list_failed_stages
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.helpers.images import load_small_pair
from train.checkpoint import Checkpoint

# Users' stored features carry these.
FORMAT_1_FEATURE_IDS = {"fast": "e0de18043c27d8cc", "accurate": "e01f87b86b999238", "spectral": "ab50fe19ef4eb452"}


@pytest.mark.parametrize("name", FORMAT_1_FEATURE_IDS)
def test_pretrained_models_keep_their_feature_identifiers(name):
    assert Bundle.open(name).feature_id == FORMAT_1_FEATURE_IDS[name]


@pytest.mark.parametrize("name", ["rfnet", "spectral", "vggdet"])  # together they have every kind of network
def test_a_bundle_that_is_exported_again_keeps_its_identity_and_passes_the_parity_check(name, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "VIEW_PAIR_COUNT", 5)  # saves time
    assert main([name, "--out", str(tmp_path / "bundle")]) == 0
    actual = Bundle.open(tmp_path / "bundle")
    expected = Bundle.open(name)
    assert (actual.name, actual.feature_id, actual.graphs) == (name, expected.feature_id, expected.graphs)
    assert (actual.config.selection, actual.config.matching) == (expected.config.selection, expected.config.matching)
    np.testing.assert_array_equal(actual.orientation_weights, expected.orientation_weights)
    for file_name in WEIGHTS_FILE, "vocabulary.npz":
        assert actual.file_hashes[file_name] == expected.file_hashes[file_name]
    assert not any(b"site-packages" in path.read_bytes() for path in actual.directory.iterdir())
    assert not list_failed_stages(create_parity_check(actual.directory).check_serving(["int8"]))


def test_a_format_1_run_replaces_a_bundle_under_a_new_name_with_the_identifier_of_format_1(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "VIEW_PAIR_COUNT", 5)  # tests/examples exports with both defaults
    monkeypatch.setattr(vocabulary, "DESCRIPTOR_COUNT", 2048)
    directory = shutil.copytree(MODELS_DIRECTORY / "vggdet", tmp_path / "bundle")
    assert main([str(FORMAT_1_DIRECTORY / "run"), "--out", str(directory), "--name", "mine"]) == 0
    matcher = Matcher(directory, "cpu")
    features = matcher.extract(load_small_pair()[0])
    weights = matcher.bundle.read_verified_file(WEIGHTS_FILE)
    assert (features.model, features.weights) == ("mine", compute_sha256(weights)[:16])
    assert {name.split(".")[0] for name in load(weights)} == {"descriptor"}
    assert {path.name for path in directory.iterdir()} == {"manifest.json", *matcher.bundle.file_hashes}
    assert "vocabulary.npz" in matcher.bundle.file_hashes


@pytest.mark.parametrize("corruption", ["missing", "renamed", "nan", "overflow"])
def test_a_corrupt_weight_stops_the_export(corruption, tmp_path):
    checkpoint = Checkpoint.open("fast")
    tensors = dict(checkpoint.tensors)
    name = "model/descriptor.head.weight"
    weight = tensors.pop(name).float()
    replacements = {
        "renamed": {f"{name}2": weight},
        "nan": {name: weight * torch.nan},
        "overflow": {name: weight + 1e5},
    }
    with pytest.raises(ModelError, match=r"descriptor\.head\.weight"):
        export_checkpoint(replace(checkpoint, tensors=tensors | replacements.get(corruption, {})), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


class DataDependentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(16, 16)

    def forward(self, patches):
        descriptors = self.dense(patches.flatten(1))
        return descriptors if descriptors.sum() > 0 else -descriptors


def test_a_custom_network_that_cannot_be_exported_gets_a_one_line_error(tmp_path):
    with pytest.raises(ModelError, match=r"shape \(2, D\) for 2 patches, got shape \(2, 1, 4, 4\)"):
        create_custom_model(nn.Identity(), patch_size=4)
    with pytest.raises(ModelError, match=r"^cannot export [^\n]+$"):
        export_bundle(create_custom_model(DataDependentNetwork(), patch_size=4), tmp_path / "bundle", "mine")
    assert not list(tmp_path.iterdir())


def test_a_descriptor_that_is_inaccurate_in_int8_stays_in_fp32(caplog):
    torch.manual_seed(0)
    descriptor = create_custom_model(nn.Sequential(nn.Flatten(), nn.Linear(16, 16)), patch_size=4).descriptor
    patches = torch.randn(8, 16).numpy()
    patches[0, 0] = 1e4  # the scale that covers this rounds all other values to 0
    graphs = export_network("descriptor", descriptor, [{"patches": patches}])
    assert graphs["int8"] == graphs["fp32"]
    assert "stays in FP32" in caplog.text
