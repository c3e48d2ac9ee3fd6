import pytest
import torch
from safetensors.torch import save

from runtime import samples
from runtime.bundle import Bundle, compute_sha256
from train.checkpoint import Checkpoint
from train.cli import main
from train.feature_id import compute_feature_id, record_feature_id


def create_weights(descriptor, verifier):
    return {"descriptor.weight": torch.full((2, 2), descriptor), "verifier.weight": torch.full((2, 2), verifier)}


def test_the_identifier_depends_on_the_extractor_and_not_on_the_verifier():
    feature_id = compute_feature_id(create_weights(1.0, 1.0), {})
    assert compute_feature_id(create_weights(1.0, 2.0), {}) == feature_id
    assert compute_feature_id(create_weights(1.0001, 1.0), {}) == feature_id  # a bundle stores FP16
    assert compute_feature_id(create_weights(2.0, 1.0), {}) != feature_id


def test_an_identifier_of_format_1_lasts_until_the_extractor_changes():
    weights = create_weights(1.0, 1.0)
    format_1_id = compute_sha256(save({name: tensor.half() for name, tensor in weights.items()}))[:16]
    feature_ids = record_feature_id(weights)
    assert compute_feature_id(create_weights(1.0, 2.0), feature_ids) == format_1_id
    assert compute_feature_id(create_weights(2.0, 1.0), feature_ids) != format_1_id


def test_a_pretrained_model_passes_its_identifier_on(model):
    checkpoint = Checkpoint.open(model)
    feature_id = compute_feature_id(checkpoint.create_model().state_dict(), checkpoint.feature_ids)
    assert feature_id == Bundle.open(model).feature_id


@pytest.mark.parametrize("verifier_fraction", [1, 0.5])
def test_fine_tuning_keeps_the_identifier_only_if_it_leaves_the_descriptor_alone(verifier_fraction, tmp_path):
    settings = [f"verifier_share={verifier_fraction}", "batch=8", "verifier_batch=8", "width=128", "height=96"]
    arguments = ["--data", str(samples.LEFT.parent), "--init", "spectral", "--steps", "4", "--out", str(tmp_path)]
    assert main(["spectral", *arguments, "--set", *settings]) == 0
    checkpoint = Checkpoint.open(tmp_path)
    name = "model/verifier.decision.classes"
    assert not torch.equal(checkpoint.tensors[name].half(), Checkpoint.open("spectral").tensors[name])
    feature_id = compute_feature_id(checkpoint.create_model().state_dict(), checkpoint.feature_ids)
    assert (feature_id == Bundle.open("spectral").feature_id) == (verifier_fraction == 1)
