"""`vggdet`: the covariant detector, with a polar descriptor."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from runtime.core.config import ModelConfig, SelectionConfig, VotingHead
from runtime.core.constants import POLAR_SECTOR_COUNT
from runtime.errors import InputError
from train import dense, losses
from train.data.batches import Sampler
from train.data.correspondences import CORNER_SELECTION
from train.data.seeded_source import SeededSource
from train.data.standard_patches import create_standard_patch_sampler
from train.data.view_batches import create_view_batch_sampler
from train.data.view_pairs import AugmentationConfig
from train.models.model import Model
from train.models.polar import create_polar_task
from train.networks.polar import MEDIUM
from train.networks.vggdet import STRIDE, VggDet
from train.ops.heads import accumulate_votes
from train.settings import Settings, define_setting
from train.task import Losses, TrainingTask, build_schedule, create_optimizer

HEAD = VotingHead(STRIDE)
SELECTION = SelectionConfig(threshold=1e-4)
PIXELS_PER_KEYPOINT = 130  # denser than a typical extraction, so that the highest peaks are a selection
VOTES_PER_KEYPOINT = 8.0  # the total vote weight that stands for one expected keypoint
BORDER_PX = 4


@dataclass(frozen=True)
class VggDetSettings(Settings):
    """Adds VGG-Det's settings."""

    detector_fraction: float = define_setting("detector_share", 0.9, maximum=1)  # of the steps, on standard patches
    detector_batch_size: int = define_setting("detector_batch", 128, minimum=1)
    detector_learning_rate: float = define_setting("detector_rate", 5e-3)
    identity_weight: float = define_setting("identity_weight", 1.0)  # the paper's beta
    uses_sgd: bool = define_setting("sgd", False)
    repeatability_fraction: float = define_setting("repeatability_fraction", 0.0, maximum=1)  # of the steps
    view_pair_count: int = define_setting("view_pairs", 4, minimum=1)  # per step of the repeatability task
    cross_spectral_probability: float = define_setting("reversal", 0.0, maximum=1)  # in that task
    detector_width: int = define_setting("detector_width", 64, minimum=1, maximum=1024, network="detector")
    uses_mish: bool = define_setting("mish", True, network="detector")
    has_confidence: bool = define_setting("confidence", False, network="detector")


class VggDetModel(Model):
    """VGG-Det, and the medium polar network without offsets.

    Args:
        settings: The hyperparameters.

    Raises:
        InputError: the fractions of the steps add up to more than 1.
    """

    name = "vggdet"
    defaults = VggDetSettings(
        step_count=16_000,
        learning_rate=1e-3,
        detector_fraction=0.3,
        repeatability_fraction=0.6,
        view_pair_count=1,
        detector_width=32,
        uses_mish=False,
        has_confidence=True,
    )
    presets: ClassVar = {
        "paper": {
            "sgd": True,
            "detector_rate": 0.01,
            "steps": 37_500,
            "detector_share": 0.5,
            "repeatability_fraction": 0,
            "mish": True,
            "confidence": False,
        }
    }
    settings: VggDetSettings
    detector: VggDet

    def __init__(self, settings: VggDetSettings) -> None:
        total_fraction = settings.detector_fraction + settings.repeatability_fraction
        if total_fraction > 1:
            raise InputError(f"detector_share + repeatability_fraction must be at most 1, got {total_fraction:g}")
        config = ModelConfig(HEAD, SELECTION, MEDIUM.create_pattern(), sector_count=POLAR_SECTOR_COUNT)
        descriptor = MEDIUM.create_network(predicts_offsets=False)
        detector = VggDet(settings.detector_width, settings.uses_mish, settings.has_confidence)
        super().__init__(settings, config, descriptor, detector)

    def create_schedule(self) -> list[TrainingTask]:
        """Return the detector's steps on standard patches, then those on whole views, then the descriptor's."""
        settings = self.settings
        sgd_schedule = _decay_exponentially if settings.uses_sgd else None
        phases = []
        for name, fraction, create_sampler, compute_losses in (
            ("detector", settings.detector_fraction, self._create_patch_sampler, self._compute_patch_losses),
            ("repeatability", settings.repeatability_fraction, self._create_view_sampler, self._compute_view_losses),
        ):
            optimizer, lr_schedule = create_optimizer(self.detector, settings.detector_learning_rate, sgd_schedule)
            task = TrainingTask(name, self.detector, optimizer, create_sampler, compute_losses, lr_schedule)
            phases.append((task, fraction))
        if (
            settings.detector_fraction + settings.repeatability_fraction == 1
        ):  # no rounding remainder for the descriptor
            return build_schedule(settings.step_count, phases, [max(phases, key=lambda phase: phase[1])[0]])
        descriptor_task = create_polar_task(
            self.descriptor, self.config.pattern, CORNER_SELECTION, settings, AugmentationConfig()
        )
        return build_schedule(settings.step_count, phases, [descriptor_task])

    def _create_patch_sampler(self, source: SeededSource) -> Sampler:
        return create_standard_patch_sampler(
            source, self.settings.view_size, self.settings.detector_batch_size, self.config.pattern.intensity_lut
        )

    def _create_view_sampler(self, source: SeededSource) -> Sampler:
        augmentation = AugmentationConfig(
            log_zoom_std=0.15,
            log_anisotropy_std=0.2,
            occlusion_probability=0,
            cross_spectral_probability=self.settings.cross_spectral_probability,
        )
        return create_view_batch_sampler(source, self.settings.view_size, augmentation, self.settings.view_pair_count)

    def _compute_patch_losses(
        self, standard_patches: Tensor, warped_patches: Tensor, matrices: Tensor, shifts: Tensor
    ) -> Losses:
        offsets = self.detector.predict_windows(torch.cat([standard_patches, warped_patches])[:, None])[0]
        standard_offsets, warped_offsets = offsets.flatten(1).chunk(2)
        return {
            "covariance": losses.covariance_loss(standard_offsets, warped_offsets, matrices, shifts),
            "identity": self.settings.identity_weight * losses.identity_loss(standard_offsets),
        }

    def _compute_view_losses(self, views: Tensor, homographies: Tensor) -> Losses:
        """Score each view's vote map as a prediction of the keypoints of the other view."""
        view_count, height, width = views.shape
        intensities = dense.create_constant(self.config.pattern.intensity_lut, views.device)[views.long()]
        maps = self.detector(intensities[:, None])
        with torch.autocast(views.device.type, enabled=False):
            # The views are stacked along y, so that one call serves the batch.
            stacked_maps = maps.transpose(0, 1).flatten(1, 2)
            votes = accumulate_votes(stacked_maps, stacked_maps.shape[1] * STRIDE, width, HEAD)
            votes = votes.reshape(view_count, -1, width)[:, :height]
            _, is_visible = dense.warp_pixel_grid((height, width), homographies, BORDER_PX)
            peaks, is_peak = dense.find_peaks(
                votes.detach() * is_visible, SelectionConfig(threshold=0), height * width // PIXELS_PER_KEYPOINT
            )
            is_valid = is_peak & dense.limit_to_visible_fraction(is_visible, is_peak.shape[1])
            targets = dense.swap_views(dense.warp_points(peaks, homographies))
            densities = votes / VOTES_PER_KEYPOINT
            peak_densities = dense.sample_images(densities, targets)
            loss = losses.repeatability_loss(densities, peak_densities, dense.swap_views(is_valid), is_visible)
        return {"repeatability": loss}


def _decay_exponentially(progress: float) -> float:
    """Decay the learning rate to 5% over the task."""
    return float(0.05**progress)
