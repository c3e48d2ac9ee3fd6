"""Equivalent forms of the trained networks, in the layers that inference engines run fastest."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from runtime.core.constants import POLAR_MAX_OFFSET, POLAR_SECTOR_COUNT
from train.networks.polar import PolarNet, SectorLayer

ADJACENT_SECTOR_INDICES = torch.arange(1, 2 * POLAR_SECTOR_COUNT + 1) // 2 % POLAR_SECTOR_COUNT  # 0, 1, 1, 2, ..., 7, 0
BATCH_NORM_FUSIONS: dict[tuple[type, type], Callable[..., nn.Module]] = {
    (nn.Linear, nn.BatchNorm1d): fuse_linear_bn_eval,
    (nn.Conv2d, nn.BatchNorm2d): fuse_conv_bn_eval,
}


def fuse_for_inference(network: nn.Module) -> nn.Module:
    """Fold batch normalization into the layers before it, and replace layers that export poorly.

    Args:
        network: A detector, descriptor or verifier. It is not modified.

    Returns:
        A network in evaluation mode that computes the same function.
    """
    network = copy.deepcopy(network).eval()
    if isinstance(network, PolarNet):
        network = FusedPolarNet(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Mish):
                setattr(parent, name, SigmoidMish())
        if isinstance(parent, nn.Sequential):
            for index, (layer, next_layer) in enumerate(pairwise(list(parent))):
                fuse = BATCH_NORM_FUSIONS.get((type(layer), type(next_layer)))
                if fuse and next_layer.track_running_stats and next_layer.affine:
                    parent[index] = fuse(layer, next_layer)
                    parent[index + 1] = nn.Identity()
    return network.eval().requires_grad_(False)


class SigmoidMish(nn.Module):
    """Mish by way of a sigmoid. Opset 17 has no Mish, and ONNX Runtime's Softplus is several times slower."""

    def forward(self, x: Tensor) -> Tensor:
        """Return x tanh(softplus(x))."""
        complement = (-x).sigmoid()
        return x / (0.5 + 0.5 * (complement * complement)) - x


class FusedPolarNet(nn.Module):
    """A polar network in which each layer, and both heads together, are one matrix multiplication.

    Args:
        network: The trained network, in evaluation mode.
    """

    def __init__(self, network: PolarNet) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_FusedSectorLayer(layer) for layer in network.layers)  # type: ignore[arg-type]
        heads = [head.get_weight_and_bias() for head in (network.head, network.offset) if head is not None]
        self.weight = nn.Parameter(torch.cat([weight for weight, _ in heads]))
        self.bias = nn.Parameter(torch.cat([bias for _, bias in heads]))
        self.descriptor_dim = len(heads[0][0])
        self.predicts_offsets = network.offset is not None

    def forward(self, patches: Tensor) -> tuple[Tensor, ...]:
        """Return the descriptors of (N, P) `patches`, and the offsets if the network predicts them."""
        x = patches
        for index, layer in enumerate(self.layers):
            x = layer(x).relu() if index else layer(x).abs()
        outputs = F.linear(x.reshape(-1, self.weight.shape[1]), self.weight, self.bias)
        vectors = outputs[:, : self.descriptor_dim]
        descriptors = vectors * ((vectors * vectors).sum(1, keepdim=True) + 1e-12).rsqrt()
        if not self.predicts_offsets:
            return (descriptors,)
        return descriptors, outputs[:, self.descriptor_dim :].clamp(-POLAR_MAX_OFFSET, POLAR_MAX_OFFSET)


class _FusedSectorLayer(nn.Module):
    """A sector layer with its batch normalization folded in. The output has one row per sector of each keypoint."""

    def __init__(self, layer: SectorLayer) -> None:
        super().__init__()
        self.dense = fuse_linear_bn_eval(layer.dense, layer.norm)
        self.input_size = layer.input_size
        self.is_paired = layer.is_paired

    def forward(self, x: Tensor) -> Tensor:
        if self.is_paired:
            x = x.reshape(-1, POLAR_SECTOR_COUNT, self.input_size).index_select(1, ADJACENT_SECTOR_INDICES)
        return self.dense(x.reshape(-1, self.dense.in_features))
