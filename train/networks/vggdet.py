"""VGG-Det: a covariant detector, which predicts the offset from a window's center to the nearest feature."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from train.ops.heads import compute_local_contrast

WINDOW_SIZE = 32
STRIDE = 4
FIRST_WIDTHS = 8, 8, 16, 16, 32
HIDDEN_SIZE = 256
POOLED_LAYERS = 1, 3
INTENSITY_UNIT = 32.0  # normalizes the frame's contrast to about 1
OFFSET_UNIT_PX = 4.0
MAX_CONFIDENCE = 4.0


class VggDet(nn.Module):
    """Six 3x3 convolutions, a fully connected layer and the offset head, as one fully convolutional network.

    Args:
        last_width: The number of channels of the sixth convolution.
        uses_mish: True selects the paper's activation. False selects SiLU, which is faster on a CPU.
        has_confidence: Whether a second head predicts a factor on each window's vote.
    """

    def __init__(self, last_width: int = 64, uses_mish: bool = True, has_confidence: bool = False) -> None:
        super().__init__()
        widths = [*FIRST_WIDTHS, last_width, HIDDEN_SIZE]
        layers: list[nn.Module] = []
        for index, (input_width, width) in enumerate(zip([1, *widths[:-1]], widths, strict=True)):
            kernel_size = 3 if index < len(widths) - 1 else 1
            layers += [nn.Conv2d(input_width, width, kernel_size, bias=False), nn.BatchNorm2d(width)]
            layers.append(nn.Mish() if uses_mish else nn.SiLU())
            if index in POOLED_LAYERS:
                layers.append(nn.MaxPool2d(2))
        self.stack = nn.Sequential(*layers, nn.Conv2d(HIDDEN_SIZE, 2, 1))
        self.confidence = nn.Conv2d(HIDDEN_SIZE, 1, 1) if has_confidence else None
        self.to(memory_format=torch.channels_last)

    def predict_windows(self, image: Tensor) -> tuple[Tensor, Tensor | float]:
        """Evaluate every fourth 32x32 window that is inside an image.

        Args:
            image: (B, 1, H, W) intensities, as `SamplingPattern.intensity_lut` gives them.

        Returns:
            The (B, 2, h, w) offsets in pixels, and the (B, 1, h, w) confidences, or 1 without that head.
        """
        *hidden_layers, offset_head = self.stack
        features = image / INTENSITY_UNIT - 4
        for layer in hidden_layers:
            features = layer(features)
        offsets = offset_head(features).float() * OFFSET_UNIT_PX
        if self.confidence is None:
            return offsets, 1.0
        return offsets, self.confidence(features).float().sigmoid() * MAX_CONFIDENCE

    def forward(self, frame: Tensor) -> Tensor:
        """Compute the input of `train.ops.heads.accumulate_votes`.

        Args:
            frame: (B, 1, H, W) intensities, as `SamplingPattern.intensity_lut` gives them.

        Returns:
            (B, 3, ceil(H / 4), ceil(W / 4)): dx, dy and the weight of the vote of the window at every fourth pixel.
        """
        padded = F.pad(frame, [WINDOW_SIZE // 2, WINDOW_SIZE // 2 - 1] * 2, "replicate")
        offsets, confidences = self.predict_windows(padded)
        contrast_weights = (compute_local_contrast(frame, STRIDE) / INTENSITY_UNIT).sqrt()
        return torch.cat([offsets, contrast_weights * confidences], 1)
