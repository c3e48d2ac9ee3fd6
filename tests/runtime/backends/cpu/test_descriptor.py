"""The int8 polar network against the PyTorch one, with bounds checking on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.backends.cpu.loader import allocate_aligned, list_supported_targets, load_core
from runtime.backends.cpu.stages import pack_network
from runtime.backends.polar_weights import BATCH_NORM_TENSORS, PolarLayer, PolarWeights
from runtime.core.tolerances import TOLERANCES
from tests.helpers.images import generators
from train.networks.polar import LARGE, MEDIUM, SMALL, PolarNetConfig

CONFIGS = [SMALL, MEDIUM, LARGE, PolarNetConfig(4, 20, (16,), 256), PolarNetConfig(8, 30, (48, 272, 32, 16))]


def create_network(rng, config, predicts_offsets=True):
    network = config.create_network(predicts_offsets).eval().requires_grad_(False)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):
            tensor.copy_(torch.tensor(rng.uniform(0.5, 2, tensor.shape)))
        elif tensor.is_floating_point():
            sigma = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3
            tensor.copy_(torch.tensor(rng.normal(float(name.endswith("norm.weight")), sigma, tensor.shape)))
    return network


def get_weights(network):
    layers = [
        PolarLayer(layer.dense.weight.numpy(), np.stack([getattr(layer.norm, name) for name in BATCH_NORM_TENSORS]))
        for layer in network.layers
    ]
    offset_weight = None if network.offset is None else network.offset.weight.numpy()
    return PolarWeights(tuple(layers), network.head.weight.numpy(), network.head.bias.numpy(), offset_weight)


def run_kernel(core, network, patches):
    packed = pack_network(core, patches.shape[1], get_weights(network))
    descriptors = np.empty((len(patches), packed.shape.descriptor_dim), np.float32)
    offsets = np.empty((len(patches), 2), np.float32)
    buffer = allocate_aligned(core.descriptor.BUFFER_BYTES)
    core.descriptor.run_network(packed, patches, np.arange(len(patches), dtype=np.uint32), buffer, descriptors, offsets)
    return descriptors, offsets


def assert_equals_reference(network, patches):
    descriptors, offsets = run_kernel(load_core(check_bounds=True), network, patches)
    expected_descriptors, *expected_offsets = (output.numpy() for output in network(torch.tensor(patches)))
    assert np.abs(1 - (descriptors * expected_descriptors).sum(1)).max() < TOLERANCES["int8"].descriptors / 4
    np.testing.assert_allclose(offsets, expected_offsets[0] if expected_offsets else 0, atol=0.1)


@given(generators, st.sampled_from(CONFIGS), st.booleans(), st.integers(1, 8))
def test_network_equals_reference(rng, config, predicts_offsets, patch_count):
    patches = rng.normal(size=(patch_count, len(config.create_pattern()))).astype(np.float32)
    patches[1:2] = 0
    assert_equals_reference(create_network(rng, config, predicts_offsets), patches)


@given(generators, st.sampled_from(CONFIGS), st.sampled_from([1e-3, 1.0, 30.0]), st.sampled_from([1, 2, 4]))
def test_accumulators_do_not_wrap_when_inputs_are_parallel_to_weights(rng, config, gain, period):
    """Parallel vectors reach the Cauchy-Schwarz bound. A period of 2 or 4 confines them to some accumulator lanes."""
    network = create_network(rng, config, predicts_offsets=False)
    for layer in network.layers:
        layer.dense.weight.zero_()[:, ::period] = gain
        layer.norm.reset_parameters()
        layer.norm.weight[torch.arange(len(layer.norm.weight)) % period > 0] = 0
    network.head.weight.zero_()[..., ::period] = torch.tensor(rng.normal(size=(len(network.head.weight), 1, 1)))
    patches = np.zeros((2, len(config.create_pattern())), np.float32)
    patches[:, ::period] = [[gain], [-gain]]
    assert_equals_reference(network, patches)


@pytest.mark.parametrize("target", list_supported_targets()[1:], ids=lambda target: target.name)
def test_targets_agree(target):
    rng = np.random.default_rng(0)
    network = create_network(rng, SMALL)
    patches = rng.normal(size=(8, len(SMALL.create_pattern()))).astype(np.float32)
    actual, _ = run_kernel(load_core(target.name), network, patches)
    expected, _ = run_kernel(load_core(), network, patches)
    assert np.median(np.abs(actual - expected)) < 1e-6  # a fused multiply-add can change a rounding, rarely


@pytest.mark.parametrize(
    "config", [PolarNetConfig(10, 48, (64,)), PolarNetConfig(12, 48, (40,)), PolarNetConfig(12, 48, (64,), 64)]
)
def test_unsupported_sizes_give_an_empty_network(config):
    weights = get_weights(create_network(np.random.default_rng(0), config))
    assert len(pack_network(load_core(), len(config.create_pattern()), weights).packed) == 0
