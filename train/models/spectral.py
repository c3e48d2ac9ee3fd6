"""`spectral`: a polar descriptor trained across spectra, with AFD-Net as its verifier."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from runtime.core.config import CornerHead, MatchingConfig, ModelConfig
from runtime.core.constants import POLAR_SECTOR_COUNT
from train import losses
from train.data.batches import Sampler
from train.data.correspondences import CORNER_SELECTION
from train.data.patch_pairs import create_patch_pair_sampler
from train.data.seeded_source import SeededSource
from train.data.view_pairs import AugmentationConfig
from train.models.model import Model
from train.models.polar import create_polar_task
from train.networks.afdnet import PATCH_SIZE, STRIDES, AfdNet
from train.networks.polar import LARGE
from train.ops.patches import create_grid_pattern
from train.settings import Settings, define_setting
from train.task import Losses, TrainingTask, build_schedule, create_optimizer

DESCRIPTOR_AUGMENTATION = AugmentationConfig(
    log_zoom_std=0.2, log_anisotropy_std=0.15, occlusion_probability=0.3, cross_spectral_probability=0.7
)


@dataclass(frozen=True)
class SpectralSettings(Settings):
    """Adds AFD-Net's settings."""

    verifier_fraction: float = define_setting("verifier_share", 0.35, maximum=1)  # of the steps
    verifier_batch_size: int = define_setting("verifier_batch", 128, minimum=4)  # pairs, of which half match
    verifier_learning_rate: float = define_setting("verifier_rate", 3e-3)
    aggregation_depth: int = define_setting("depth", 3, minimum=1, maximum=len(STRIDES), network="verifier")
    verifier_width: int = define_setting("verifier_width", 16, minimum=2, maximum=256, network="verifier")
    unaugmented_probability: float = define_setting("unaugmented", 0.0, maximum=1)  # of a real pair
    uses_sgd: bool = define_setting("sgd", False)


class SpectralModel(Model):
    """The large polar network on corners, and AFD-Net.

    Args:
        settings: The hyperparameters.
    """

    name = "spectral"
    defaults = SpectralSettings(step_count=30_000, learning_rate=3e-3, unaugmented_probability=0.6)
    presets: ClassVar = {
        "paper": {
            "sgd": True,
            "verifier_rate": 0.01,
            "verifier_batch": 256,
            "steps": 100_000,
        }
    }
    settings: SpectralSettings
    verifier: AfdNet

    def __init__(self, settings: SpectralSettings) -> None:
        config = ModelConfig(
            CornerHead(),
            CORNER_SELECTION,
            LARGE.create_pattern(),
            LARGE.descriptor_dim,
            POLAR_SECTOR_COUNT,
            verifier_pattern=create_grid_pattern(PATCH_SIZE, 1, log_offset=None, variance_epsilon=None),
            matching=MatchingConfig(use_guided_matching=True),
        )
        descriptor = LARGE.create_network()
        verifier = AfdNet(settings.aggregation_depth, settings.verifier_width)
        super().__init__(settings, config, descriptor, verifier=verifier)

    def create_schedule(self) -> list[TrainingTask]:
        """Return the descriptor's steps, followed by the verifier's."""
        settings = self.settings
        sgd_schedule = _decay_stepwise if settings.uses_sgd else None
        optimizer, lr_schedule = create_optimizer(self.verifier, settings.verifier_learning_rate, sgd_schedule)
        verifier_task = TrainingTask(
            "verifier", self.verifier, optimizer, self._create_sampler, self._compute_losses, lr_schedule
        )
        descriptor_task = create_polar_task(
            self.descriptor, self.config.pattern, CORNER_SELECTION, settings, DESCRIPTOR_AUGMENTATION
        )
        return build_schedule(settings.step_count, [(descriptor_task, 1 - settings.verifier_fraction)], [verifier_task])

    def _create_sampler(self, source: SeededSource) -> Sampler:
        positive_count = self.settings.verifier_batch_size // 2
        return create_patch_pair_sampler(
            source, PATCH_SIZE, self.settings.view_size, positive_count, self.settings.unaugmented_probability
        )

    def _compute_losses(self, patches0: Tensor, patches1: Tensor, negative_indices: Tensor) -> Losses:
        """Compare each of `patches0` with its match and with one negative. The stack runs once per patch."""
        levels = [level.chunk(2) for level in self.verifier.compute_features(torch.cat([patches0, patches1]))]
        features0 = [torch.cat([level0, level0]) for level0, _ in levels]
        features1 = [torch.cat([level1, level1.index_select(0, negative_indices)]) for _, level1 in levels]
        labels = (torch.arange(2 * len(patches0), device=patches0.device) < len(patches0)).long()
        return {
            "aggregate": losses.cosine_margin_loss(self.verifier.compare_features(features0, features1), labels),
            "guide": losses.cosine_margin_loss(self.verifier.compare_last_features(features0, features1), labels),
        }


def _decay_stepwise(progress: float) -> float:
    """Multiply the learning rate by 0.9 after each twentieth of the task."""
    return 0.9 ** int(20 * progress)
