"""A descriptor of log-polar patches. Rotating the image by one sector shifts its output cyclically."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.core.config import SamplingPattern
from runtime.core.constants import POLAR_MAX_OFFSET, POLAR_SECTOR_COUNT

ANGLE_COUNT = 24  # samples per ring
INNER_RADIUS_PX = 1.5
PAIRED_LAYER_COUNT = 2  # the first layers, which also read the next sector


@dataclass(frozen=True)
class PolarNetConfig:
    """The size of a polar network and of its patches.

    Attributes:
        ring_count: The number of rings.
        radius_px: The radius of the outer ring.
        widths: The number of outputs per sector of each hidden layer.
        descriptor_dim: The length of a descriptor, a multiple of `POLAR_SECTOR_COUNT`.
    """

    ring_count: int
    radius_px: float
    widths: tuple[int, ...]
    descriptor_dim: int = 128

    def create_pattern(self, max_scale: float = 1.0) -> SamplingPattern:
        """Create rings of geometrically increasing radius. Odd rings are staggered, and large ones use coarser levels.

        Args:
            max_scale: The largest keypoint scale.

        Returns:
            The samples, ordered by angle and then by ring.
        """
        radii = np.geomspace(INNER_RADIUS_PX, self.radius_px, self.ring_count)
        angles = (np.arange(ANGLE_COUNT)[:, None] + np.arange(self.ring_count) % 2 / 2) * 2 * np.pi / ANGLE_COUNT
        levels = np.floor(np.log2(0.7 * radii * 2 * np.pi / ANGLE_COUNT)).clip(0) + np.zeros_like(angles)
        samples = np.stack([radii * np.cos(angles), radii * np.sin(angles), levels], -1)
        return SamplingPattern(samples.reshape(-1, 3).astype(np.float32), max_scale)

    def create_network(self, predicts_offsets: bool = True) -> "PolarNet":
        """Return a network with random weights, which has an offset head if `predicts_offsets`."""
        return PolarNet(self.ring_count, self.widths, self.descriptor_dim, predicts_offsets)


SMALL = PolarNetConfig(12, 48, (64, 64))
MEDIUM = PolarNetConfig(12, 48, (96, 96))
LARGE = PolarNetConfig(16, 60, (160, 160, 160))


class PolarNet(nn.Module):
    """Fully connected layers whose weights are shared between sectors.

    Args:
        ring_count: The number of rings of a patch.
        widths: The number of outputs per sector of each hidden layer.
        descriptor_dim: The length of a descriptor.
        predicts_offsets: Whether the network also refines the keypoint's position.
    """

    def __init__(self, ring_count: int, widths: Sequence[int], descriptor_dim: int, predicts_offsets: bool) -> None:
        super().__init__()
        input_sizes = [ring_count * ANGLE_COUNT // POLAR_SECTOR_COUNT, *widths]
        self.layers = nn.ModuleList(
            SectorLayer(input_sizes[index], width, is_paired=index < PAIRED_LAYER_COUNT)
            for index, width in enumerate(widths)
        )
        self.width = POLAR_SECTOR_COUNT * widths[-1]
        self.head = CirculantLinear(widths[-1], descriptor_dim // POLAR_SECTOR_COUNT)
        self.offset = EquivariantOffsetHead(widths[-1]) if predicts_offsets else None

    def forward(self, patches: Tensor) -> tuple[Tensor, ...]:
        """Describe patches.

        Args:
            patches: (N, `ANGLE_COUNT` x `ring_count`) normalized intensities.

        Returns:
            (N, `descriptor_dim`) unit vectors and, with an offset head, (N, 2) offsets in units of the scale.
        """
        first_layer, *other_layers = self.layers
        features = first_layer(patches).abs()  # invariant to the polarity of an edge
        for layer in other_layers:
            features = layer(features).relu()
        features = features.reshape(-1, self.width)
        descriptors = F.normalize(self.head(features).float(), eps=1e-6)
        if self.offset is None:
            return (descriptors,)
        return descriptors, self.offset(features).float().clamp(-POLAR_MAX_OFFSET, POLAR_MAX_OFFSET)


class SectorLayer(nn.Module):
    """One fully connected layer with batch normalization, applied to each sector.

    Args:
        input_size: The number of inputs per sector.
        output_size: The number of outputs per sector.
        is_paired: Whether each sector also reads the next one.
    """

    def __init__(self, input_size: int, output_size: int, is_paired: bool) -> None:
        super().__init__()
        self.input_size = input_size
        self.is_paired = is_paired
        self.dense = nn.Linear(input_size * (1 + is_paired), output_size, bias=False)
        self.norm = nn.BatchNorm1d(output_size)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features`, N x sectors x `input_size` elements, to (N x sectors, `output_size`)."""
        if self.is_paired:
            features = features.reshape(-1, POLAR_SECTOR_COUNT, self.input_size)
            features = torch.cat([features, features.roll(-1, 1)], 2)
        return self.norm(self.dense(features.reshape(-1, self.dense.in_features)))


class CirculantLinear(nn.Module):
    """A fully connected layer whose weights depend only on the difference between the input and output sector.

    Args:
        input_size: The number of inputs per sector.
        output_size: The number of outputs per sector.
    """

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        weight = torch.randn(output_size, POLAR_SECTOR_COUNT, input_size) / math.sqrt(POLAR_SECTOR_COUNT * input_size)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(output_size))

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the parameters of the equivalent `nn.Linear`."""
        blocks = [self.weight.roll(sector, 1) for sector in range(POLAR_SECTOR_COUNT)]
        return torch.cat(blocks).flatten(1), self.bias.repeat(POLAR_SECTOR_COUNT)

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, sectors x `input_size`) `features` to (N, sectors x `output_size`)."""
        return F.linear(features, *self.get_weight_and_bias())


class EquivariantOffsetHead(nn.Module):
    """A fully connected layer whose 2D output rotates by one sector when its input shifts by one.

    Args:
        input_size: The number of inputs per sector.
    """

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, input_size))

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the parameters of the equivalent `nn.Linear`."""
        angles = torch.arange(POLAR_SECTOR_COUNT, device=self.weight.device)[:, None] * (
            2 * math.pi / POLAR_SECTOR_COUNT
        )
        radial, tangential = self.weight
        weights_x = radial * angles.cos() - tangential * angles.sin()
        weights_y = radial * angles.sin() + tangential * angles.cos()
        return torch.stack([weights_x, weights_y]).flatten(1) / POLAR_SECTOR_COUNT, self.weight.new_zeros(2)

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, sectors x `input_size`) `features` to (N, 2) offsets."""
        return F.linear(features, *self.get_weight_and_bias())
