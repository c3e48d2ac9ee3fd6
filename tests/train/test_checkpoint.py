"""The checkpoint format, including the files of format 1."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from runtime.errors import ModelError
from tests.fixtures import FORMAT_1_DIRECTORY
from tests.train.helpers import load_parameters, read_header, rewrite_checkpoint, run_command
from train.checkpoint import CHECKPOINT_FILE, Checkpoint, parse_metadata, serialize_metadata
from train.cli import main
from train.feature_id import compute_feature_id
from train.models import MODELS

FORMAT_1_SETTINGS = {
    "fast": "zoom stretch reversal",
    "rfnet": "depth oriented neighbour_mask magnification detector_rate descriptor_alone detector_alone",
    "vggdet": "detector_share detector_batch detector_rate identity_weight sgd",
    "spectral": "verifier_share verifier_batch verifier_rate depth sgd",
}


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "run")


def test_format_1_metadata_round_trips(run_directory):
    metadata = Checkpoint.open(run_directory).metadata
    assert (metadata.model_name, metadata.step, metadata.settings.batch_size) == ("fast", 4, 32)
    assert serialize_metadata(metadata) == json.loads(read_header(run_directory)["record"])


def test_format_1_run_resumes_with_its_optimizer_state(run_directory, photo_directory):
    rewrite_checkpoint(run_directory, lambda header, record, tensors: record["settings"].update(steps=6))
    before = Checkpoint.open(run_directory)
    assert main(["fast", "--data", str(photo_directory), "--out", str(run_directory), "--set", "batch=32"]) == 0
    after = Checkpoint.open(run_directory)
    assert after.metadata == replace(before.metadata, step=6)
    assert after.tensors.keys() == before.tensors.keys()
    assert after.tensors["descriptor/0/step"] == 6
    assert after.weights_hash != before.weights_hash


@pytest.mark.parametrize("model_name", FORMAT_1_SETTINGS)
def test_format_1_setting_keys_are_accepted(model_name):
    expected = {"steps", "seed", "rate", "batch", "width", "height", *FORMAT_1_SETTINGS[model_name].split()}
    assert expected <= MODELS[model_name].defaults.serialize().keys()


@pytest.mark.parametrize(
    ("model_name", "tensor_name", "expected_shape"),
    [
        ("rfnet", "descriptor.head.0.weight", (128, 8192)),
        ("vggdet", "detector.stack.20.weight", (256, 64, 1, 1)),
        ("spectral", "verifier.blocks.4.0.weight", (64, 64, 3, 3)),
    ],
)
def test_absent_settings_select_format_1_architecture(model_name, tensor_name, expected_shape, tmp_path):
    record = {"model": model_name, "settings": {}, "data": [], "command": "", "step": 1}
    weights = MODELS[model_name].create(parse_metadata(record, tmp_path).settings).state_dict()
    assert weights[tensor_name].shape == expected_shape
    assert not any("confidence" in name for name in weights)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda header, record, tensors: header.update(format="2"), "has format 2, expected 1"),
        (lambda header, record, tensors: record.pop("step"), "has no key 'step'"),
        (lambda header, record, tensors: record.update(model="other"), "model 'other' is not one of"),
        (lambda header, record, tensors: record["settings"].update(other=1), "unknown setting 'other'"),
        (lambda header, record, tensors: tensors.pop("model/descriptor.head.bias"), "descriptor.head.bias"),
    ],
)
def test_invalid_checkpoint_names_the_cause(run_directory, corrupt, expected_message):
    rewrite_checkpoint(run_directory, corrupt)
    with pytest.raises(ModelError, match=expected_message):
        Checkpoint.open(run_directory).create_model()


def test_truncated_checkpoint_is_rejected(run_directory):
    path = run_directory / CHECKPOINT_FILE
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="is corrupt"):
        Checkpoint.open(run_directory)


def test_pretrained_name_takes_precedence_over_run_directory(run_directory, monkeypatch):
    expected = load_parameters("fast")
    monkeypatch.chdir(run_directory.parent)
    run_directory.rename("fast")
    assert torch.equal(load_parameters("fast"), expected)
    assert Checkpoint.open("./fast").metadata.step == 4


def test_retraining_verifier_keeps_feature_id(photo_directory, tmp_path):
    run_directory = tmp_path / "run"
    arguments = "verifier_share=1", "verifier_width=4", "--init", "spectral", "--steps", 2
    assert run_command("spectral", [photo_directory], run_directory, *arguments) == 0
    checkpoint = Checkpoint.open(run_directory)
    assert compute_feature_id(checkpoint.create_model().state_dict(), checkpoint.feature_ids) == "ab50fe19ef4eb452"
