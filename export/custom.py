"""Models made of a user's own patch descriptor."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.bundle import Bundle
from runtime.core.validation import validate_integer, validate_positive
from runtime.errors import ModelError
from train.models import Model
from train.ops.patches import create_grid_pattern
from train.settings import Settings

BASE_MODEL = "fast"  # gives the corner detector and the matching thresholds


def create_custom_model(network: nn.Module, patch_size: int = 32, spacing: float = 1.0) -> Model:
    """Combine a patch descriptor with the detector and the matching pipeline of `fast`.

    Args:
        network: Maps (N, 1, `patch_size`, `patch_size`) upright patches, each of mean 0 and variance about 1, to (N, D)
            descriptors. They are normalized to unit length afterwards. It is put in evaluation mode, on the CPU.
        patch_size: The number of samples along each side of a patch.
        spacing: The distance between samples, in pixels of the pyramid level on which the keypoint was detected.

    Returns:
        A model for `export_bundle` and `check_parity`.

    Raises:
        InputError: `patch_size` or `spacing` is not positive.
        ModelError: the network does not return one (N, D) tensor.
    """
    patch_size = validate_integer("patch_size", patch_size)
    spacing = validate_positive("spacing", spacing)
    with torch.no_grad():
        descriptors = network.cpu().eval()(torch.zeros(2, 1, patch_size, patch_size))
    if not isinstance(descriptors, Tensor) or descriptors.ndim != 2 or len(descriptors) != 2:
        actual = f"shape {tuple(descriptors.shape)}" if isinstance(descriptors, Tensor) else type(descriptors).__name__
        raise ModelError(f"network must return a tensor of shape (2, D) for 2 patches, got {actual}")
    base_config = Bundle.open(BASE_MODEL).config
    pattern = create_grid_pattern(patch_size, spacing, max_scale=base_config.pattern.max_scale, log_offset=None)
    config = replace(base_config, pattern=pattern, descriptor_dim=descriptors.shape[1], sector_count=1)
    return Model(Settings(), config, _PatchDescriptor(network, patch_size)).eval()


class _PatchDescriptor(nn.Module):
    """Gives `network` the interface of `Model.descriptor`."""

    def __init__(self, network: nn.Module, patch_size: int) -> None:
        super().__init__()
        self.network = network
        self.patch_size = patch_size

    def forward(self, patches: Tensor) -> tuple[Tensor]:
        return (F.normalize(self.network(patches.reshape(-1, 1, self.patch_size, self.patch_size)), eps=1e-6),)
