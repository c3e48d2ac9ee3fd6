import numpy as np
import pytest
import torch
from torch import nn

from export.graphs.fusion import fuse_for_inference
from train.checkpoint import Checkpoint
from train.ops.patches import build_pyramid, sample_patches

Y, X = np.indices((64, 80))
EXTREME_IMAGES = {
    "dark": (X * Y) % 3 // 2,
    "saturated": 255 * (X > 2),
    "checkerboard": 255 * ((X // 2 + Y // 2) % 2),
    "one pixel": 255 * ((X == 60) & (Y == 40)),
}


def create_inputs(config, network_name, gray):
    pattern = config.verifier_pattern if network_name == "verifier" else config.pattern
    levels = build_pyramid(torch.from_numpy(gray), pattern)
    points = torch.tensor([[60.0, 40], [3, 3], [70.5, 57]])
    patches = sample_patches(levels, pattern, points, torch.ones(3), torch.ones(3))
    inputs = {"detector": [levels[0][None, None]], "descriptor": [patches], "verifier": [patches, patches.flip(0)]}
    return inputs[network_name]


@torch.no_grad()
def test_fused_networks_are_equivalent_and_stay_far_inside_the_range_of_fp16(model):
    networks = Checkpoint.open(model).create_model()
    maxima = []

    def record_maximum(module, inputs, output):
        maxima.append((output[0] if isinstance(output, tuple) else output).abs().max())

    for network_name, network in networks.named_children():
        fused = fuse_for_inference(network)
        for layer in fused.modules():
            layer.register_forward_hook(record_maximum)
        for gray in EXTREME_IMAGES.values():
            inputs = create_inputs(networks.config, network_name, gray)
            torch.testing.assert_close(fused(*inputs), network(*inputs), atol=1e-3, rtol=1e-3)
    assert max(maxima) < 5000


@pytest.mark.parametrize("is_sequential", [True, False])
@torch.no_grad()
def test_batch_norm_is_folded_only_where_it_follows_the_dense_layer(is_sequential):
    layers = [nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Mish()]
    layers[1].running_mean += 3
    network = (nn.Sequential(*layers) if is_sequential else nn.ModuleList(layers)).eval()
    fused = fuse_for_inference(network)
    assert isinstance(fused[1], nn.Identity) == is_sequential
    x = torch.linspace(-30, 30, 200).reshape(-1, 2)
    torch.testing.assert_close(nn.Sequential(*fused)(x), nn.Sequential(*network)(x))
