"""AFD-Net (Quan et al., ICCV 2019), which decides whether patches from two spectra show the same point."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_SIZE = 64
WIDTH_MULTIPLES = (1, 2, 3, 4, 4)  # of each block, relative to the first
STRIDES = (2, 2, 2, 1, 2)
OUTPUT_AREA = 16  # positions in the last block's feature map
INSTANCE_NORM_BLOCK_COUNT = 2
EMBEDDING_DIM = 64
COSINE_SCALE = 20.0


class AfdNet(nn.Module):
    """A Siamese stack of five blocks, and a metric head on the aggregated differences of their features.

    Args:
        depth: The number of blocks, counted from the last, whose differences are aggregated.
        base_width: The number of channels of the first block.
    """

    def __init__(self, depth: int = 3, base_width: int = 16) -> None:
        super().__init__()
        widths = [base_width * multiple for multiple in WIDTH_MULTIPLES]
        self.blocks = nn.ModuleList(
            _create_block(input_width, widths[index], STRIDES[index], index < INSTANCE_NORM_BLOCK_COUNT)
            for index, input_width in enumerate([1, *widths[:-1]])
        )
        self.bridges = nn.ModuleList()  # each maps the aggregate so far to the next level's size
        aggregate_width = widths[-depth]
        for level in range(len(widths) - depth + 1, len(widths)):
            self.bridges.append(_create_block(aggregate_width, widths[level], STRIDES[level], has_instance_norm=False))
            aggregate_width = 2 * widths[level]
        self.guide = MetricHead(2 * widths[-1] * OUTPUT_AREA)
        self.decision = MetricHead(aggregate_width * OUTPUT_AREA)
        self.to(memory_format=torch.channels_last)

    def compute_features(self, patches: Tensor) -> list[Tensor]:
        """Run the shared stack, which a matcher needs only once per keypoint.

        Args:
            patches: (N, 64, 64) or (N, 4096) gray levels in [0, 255].

        Returns:
            The (N, C, h, w) outputs of the last `depth` blocks.
        """
        levels = [patches.reshape(-1, 1, PATCH_SIZE, PATCH_SIZE) / 255]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        return levels[-len(self.bridges) - 1 :]

    def compare_features(self, features0: list[Tensor], features1: list[Tensor]) -> Tensor:
        """Aggregate the differences of two results of `compute_features`.

        Args:
            features0: Of N patches.
            features1: Of the N patches with which they are compared.

        Returns:
            (N, 2) cosines to the classes "no match" and "match".
        """
        aggregate, *differences = ((level0 - level1).abs() for level0, level1 in zip(features0, features1, strict=True))
        for bridge, difference in zip(self.bridges, differences, strict=True):
            aggregate = torch.cat([bridge(aggregate), difference], 1)
        return self.decision(aggregate)

    def compare_last_features(self, features0: list[Tensor], features1: list[Tensor]) -> Tensor:
        """Run the auxiliary head, which only training uses. The arguments and result are as in `compare_features`."""
        return self.guide(torch.cat([features0[-1] * features1[-1], features0[-1] + features1[-1]], 1))

    def forward(self, patches0: Tensor, patches1: Tensor) -> Tensor:
        """Score pairs of patches.

        Args:
            patches0: (N, 64, 64) or (N, 4096) gray levels in [0, 255].
            patches1: The same shape.

        Returns:
            (N,) probabilities that the two patches show the same point.
        """
        cosines = self.compare_features(self.compute_features(patches0), self.compute_features(patches1))
        no_match, match = cosines.unbind(1)
        return (COSINE_SCALE * (match - no_match)).sigmoid()


class MetricHead(nn.Module):
    """Two fully connected layers, and one learned direction per class.

    Args:
        input_size: The number of elements in one feature map.
    """

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_size, EMBEDDING_DIM),
            nn.BatchNorm1d(EMBEDDING_DIM),
            nn.ReLU(),
            nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM),
        )
        self.classes = nn.Parameter(torch.randn(2, EMBEDDING_DIM))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (N, 2) cosines between the embedded (N, C, h, w) `features` and the class directions."""
        embedding = F.normalize(self.layers(features.permute(0, 2, 3, 1).flatten(1)).float(), eps=1e-6)
        return (embedding[:, None] * F.normalize(self.classes)).sum(2)


def _create_block(input_width: int, output_width: int, stride: int, has_instance_norm: bool) -> nn.Sequential:
    kernel_size = 5 if input_width == 1 else 3
    block = nn.Sequential(
        nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(output_width),
        nn.ReLU(),
    )
    if has_instance_norm:
        block.extend(nn.Sequential(nn.InstanceNorm2d(output_width, affine=True), nn.ReLU()))
    return block
