"""The detector and the descriptor of RF-Net (Shen et al., CVPR 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from train.ops.heads import compute_local_contrast

CHANNEL_COUNT = 16
MIN_CONTRAST = 0.1  # gray levels; a pixel with less local contrast gets a score of 0
PATCH_SIZE = 32
DESCRIPTOR_DIM = 128
L2NET_LAYERS = (1, 1), (1, 1), (2, 2), (2, 1), (4, 2), (4, 1)  # the width relative to the first layer, and the stride


class RfDet(nn.Module):
    """A stack of 3x3 convolutions. Each layer predicts a response and a direction at its own receptive field.

    Args:
        depth: N, the number of layers.
        is_oriented: False sets every direction to the x axis.
        has_response_affine: Whether each response has a learned gain and bias after its instance normalization.
        stride: The layers run on the frame downscaled by this factor, and their outputs are interpolated.
    """

    def __init__(self, depth: int, is_oriented: bool, has_response_affine: bool = True, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.is_oriented = is_oriented
        self.layers = nn.ModuleList(
            ReceptiveLayer(CHANNEL_COUNT if index else 1, has_response_affine) for index in range(depth)
        )

    def forward(self, frame: Tensor) -> Tensor:
        """Compute the input of `train.ops.heads.softmax_nms`.

        Args:
            frame: (B, 1, H, W) gray levels in [0, 255].

        Returns:
            (B, 3N + 1, H, W): N responses, N cosines, N sines, and a weight that is 0 on flat pixels and 1 elsewhere.
        """
        height, width = frame.shape[2:]
        features = F.instance_norm(self._resize(frame, height // self.stride, width // self.stride))
        responses = []
        directions = []
        for layer in self.layers:
            features, response, direction = layer(features)
            responses.append(response.float())
            directions.append(direction.float().split(1, 1))
        cosines = torch.cat([x for x, _ in directions], 1)
        sines = torch.cat([y for _, y in directions], 1)
        if not self.is_oriented:
            cosines = cosines * 0 + 1
            sines = sines * 0
        lengths = (cosines * cosines + sines * sines + 1e-4).sqrt()
        weight = (compute_local_contrast(frame) > MIN_CONTRAST).float()
        maps = torch.cat([*responses, cosines / lengths, sines / lengths], 1)
        return torch.cat([self._resize(maps, height, width), weight], 1)

    def _resize(self, maps: Tensor, height: int, width: int) -> Tensor:
        return maps if self.stride == 1 else F.interpolate(maps, (height, width), mode="bilinear")


class ReceptiveLayer(nn.Module):
    """One layer of `RfDet`.

    Args:
        input_width: The number of input channels. With `CHANNEL_COUNT`, the layer has a shortcut.
        has_response_affine: Whether the response has a learned gain and bias.
    """

    def __init__(self, input_width: int, has_response_affine: bool) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(input_width, CHANNEL_COUNT, 3, padding=1, bias=False),
            nn.InstanceNorm2d(CHANNEL_COUNT, affine=True),
            nn.LeakyReLU(),
        )
        self.response = nn.Sequential(
            nn.Conv2d(CHANNEL_COUNT, 1, 1, bias=False), nn.InstanceNorm2d(1, affine=has_response_affine)
        )
        self.direction = nn.Conv2d(CHANNEL_COUNT, 2, 1)
        self.has_shortcut = input_width == CHANNEL_COUNT

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, the (B, 1, H, W) response and the (B, 2, H, W) direction of (B, C, H, W) `inputs`."""
        features = self.features(inputs) + inputs if self.has_shortcut else self.features(inputs)
        return features, self.response(features), self.direction(features)


class L2Net(nn.Module):
    """Seven convolutions from a 32x32 patch to a unit vector.

    Args:
        base_width: The number of channels of the first layer. L2-Net has 32.
    """

    def __init__(self, base_width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        input_width = 1
        for multiple, stride in L2NET_LAYERS:
            width = base_width * multiple
            layers += [nn.Conv2d(input_width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            input_width = width
        self.stack = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        # The seventh convolution covers the whole 8x8 map, so it is a fully connected layer.
        self.head = nn.Sequential(
            nn.Linear(8 * 8 * input_width, DESCRIPTOR_DIM, bias=False), nn.BatchNorm1d(DESCRIPTOR_DIM)
        )

    def forward(self, patches: Tensor) -> tuple[Tensor]:
        """Describe patches.

        Args:
            patches: (N, 32, 32) or (N, 1024), each with zero mean and unit variance.

        Returns:
            A tuple of one tensor: (N, 128) unit vectors.
        """
        features = self.stack(patches.reshape(-1, PATCH_SIZE, PATCH_SIZE, 1).permute(0, 3, 1, 2))
        return (F.normalize(self.head(features.permute(0, 2, 3, 1).flatten(1)).float(), eps=1e-6),)
