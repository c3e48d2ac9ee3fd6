"""Which bundles have a polar descriptor, and the errors of a corrupt one."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from runtime import ModelError
from runtime.backends.polar_weights import load_polar_weights
from runtime.bundle import WEIGHTS_FILE, Bundle, compute_sha256

HEAD_BIAS = "descriptor.head.bias"


def create_bundle(directory, content):
    (directory / WEIGHTS_FILE).write_bytes(content)
    return replace(Bundle.open("fast"), directory=directory, file_hashes={WEIGHTS_FILE: compute_sha256(content)})


def serialize_weights(changes):
    tensors = safetensors.numpy.load(Bundle.open("fast").read_verified_file(WEIGHTS_FILE)) | changes
    return safetensors.numpy.save({name: tensor for name, tensor in tensors.items() if tensor is not None})


def test_tensors_equal_those_that_safetensors_reads(tmp_path):
    content = serialize_weights({})
    weights = load_polar_weights(create_bundle(tmp_path, content))
    expected = safetensors.numpy.load(content)
    np.testing.assert_array_equal(weights.head_weight, expected["descriptor.head.weight"])
    np.testing.assert_array_equal(weights.layers[1].batch_norm[3], expected["descriptor.layers.1.norm.running_var"])


@pytest.mark.parametrize(
    "changes",
    [{HEAD_BIAS: None}, {HEAD_BIAS: np.zeros(15, np.float32)}, {"descriptor.attention.weight": np.ones(1, np.float32)}],
)
def test_other_architecture_is_not_polar(tmp_path, changes):
    assert load_polar_weights(create_bundle(tmp_path, serialize_weights(changes))) is None


def test_weight_that_is_not_finite_is_rejected(tmp_path):
    bundle = create_bundle(tmp_path, serialize_weights({HEAD_BIAS: np.full(16, np.nan, np.float32)}))
    with pytest.raises(ModelError, match="NaN"):
        load_polar_weights(bundle)


def test_truncated_file_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="corrupt"):
        load_polar_weights(create_bundle(tmp_path, serialize_weights({})[:-1000]))
