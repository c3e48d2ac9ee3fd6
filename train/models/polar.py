"""`fast` and `accurate`: corners, described by a polar network."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from runtime.core.config import CornerHead, MatchingConfig, ModelConfig, SamplingPattern, SelectionConfig
from runtime.core.constants import POLAR_SECTOR_COUNT
from train import losses
from train.data.batches import Sampler
from train.data.correspondences import (
    CORNER_SELECTION,
    Correspondences,
    detect_corners,
    match_corners,
    sample_batch,
    sample_patch_pairs,
)
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_pairs import AugmentationConfig
from train.models.model import Model
from train.networks.polar import LARGE, SMALL, PolarNetConfig
from train.settings import Settings, define_setting
from train.task import Losses, TrainingTask

INVERSE_TEMPERATURE = 22.0  # of the contrastive loss
OFFSET_LOSS_WEIGHT = 3.0
WEIGHT_DECAY = 0.02
MIN_VIEW_PAIRS_PER_BATCH = 3
WINDOW_SIZE = 400  # view pairs
BATCHES_PER_VIEW_PAIR = 2

FAST_LEVEL_WEIGHTS = (1.0, 0.6, 0.6)
FAST_MATCHING = MatchingConfig(
    use_guided_matching=True,
    seed_radius_px=44.0,
    tolerance_growth_rate=20.0,
    max_guide_match_count=128,
    refinement_patch_size=9,
    refinement_spacing_px=1.3,
    refinement_blur_sigma_px=0.55,
    refinement_max_shift=4.0,
    refinement_min_correlation=0.5,
)
ACCURATE_LEVEL_WEIGHTS = (1.0, 0.45, 0.4)
ACCURATE_MATCHING = replace(
    FAST_MATCHING,
    tilt_count=4,
    max_seed_count=512,
    seed_radius_px=40.0,
    max_guide_match_count=512,
    max_local_residual_px=3.5,
    guided_search_radius_px=7.0,
    guided_min_similarity=0.15,
    refinement_patch_size=11,
    refinement_spacing_px=1.5,
    refinement_iteration_count=5,
    refinement_max_shift=5.0,
    refinement_min_correlation=0.4,
)


@dataclass(frozen=True)
class PolarSettings(Settings):
    """Adds the fields of `AugmentationConfig` that a run may change."""

    log_zoom_std: float = define_setting("zoom", 0.45)
    log_anisotropy_std: float = define_setting("stretch", 0.55)
    cross_spectral_probability: float = define_setting("reversal", 0.1, maximum=1)


class PolarModel(Model):
    """A model whose only network is a polar descriptor."""

    settings: PolarSettings

    def create_schedule(self) -> list[TrainingTask]:
        """Return the descriptor's task for every step."""
        settings = self.settings
        augmentation = AugmentationConfig(
            log_zoom_std=settings.log_zoom_std,
            log_anisotropy_std=settings.log_anisotropy_std,
            cross_spectral_probability=settings.cross_spectral_probability,
        )
        task = create_polar_task(self.descriptor, self.config.pattern, self.config.selection, settings, augmentation)
        return [task] * settings.step_count


class FastModel(PolarModel):
    """The small polar network.

    Args:
        settings: The hyperparameters.
    """

    name = "fast"
    defaults = PolarSettings(step_count=80_000, learning_rate=1e-2)

    def __init__(self, settings: PolarSettings) -> None:
        super().__init__(settings, _create_config(SMALL, FAST_LEVEL_WEIGHTS, FAST_MATCHING), SMALL.create_network())


class AccurateModel(PolarModel):
    """The large polar network.

    Args:
        settings: The hyperparameters.
    """

    name = "accurate"
    defaults = PolarSettings(step_count=50_000, learning_rate=1e-2, log_zoom_std=0.5, view_width=400, view_height=300)

    def __init__(self, settings: PolarSettings) -> None:
        config = _create_config(LARGE, ACCURATE_LEVEL_WEIGHTS, ACCURATE_MATCHING)
        super().__init__(settings, config, LARGE.create_network())


def _create_config(network: PolarNetConfig, level_weights: tuple[float, ...], matching: MatchingConfig) -> ModelConfig:
    return ModelConfig(
        head=CornerHead(),
        selection=replace(CORNER_SELECTION, level_weights=level_weights),
        pattern=network.create_pattern(max_scale=2.0 ** (len(level_weights) - 1)),
        descriptor_dim=network.descriptor_dim,
        sector_count=POLAR_SECTOR_COUNT,
        matching=matching,
    )


def create_polar_task(
    network: nn.Module,
    pattern: SamplingPattern,
    selection: SelectionConfig,
    settings: Settings,
    augmentation: AugmentationConfig,
) -> TrainingTask:
    """Create the task that gives corresponding corners similar descriptors, and offsets that align them.

    Args:
        network: The polar network.
        pattern: The sample positions of its patches.
        selection: How the corners are selected.
        settings: Provides the learning rate, the batch size and the view size.
        augmentation: The distribution of the differences between views.

    Returns:
        The task named "descriptor".
    """

    def create_sampler(source: SeededSource) -> Sampler:
        def generate_correspondences(index: int) -> Correspondences:
            pair = source.data.sample_view_pair(source.create_rng("views", index), settings.view_size, augmentation)
            corners0 = detect_corners(pair.image0, selection, pattern)
            corners1 = detect_corners(pair.image1, selection, pattern)
            return sample_patch_pairs(pair, *match_corners(pair, corners0, corners1), pattern)

        cache = SlidingWindowCache(generate_correspondences, WINDOW_SIZE)

        def sample_correspondences(batch_index: int) -> Correspondences:
            rng = source.create_rng("batch", batch_index)
            start = batch_index // BATCHES_PER_VIEW_PAIR
            return sample_batch(rng, cache, start, settings.batch_size, MIN_VIEW_PAIRS_PER_BATCH)

        return sample_correspondences

    def compute_losses(
        patches0: Tensor, patches1: Tensor, residuals: Tensor, jacobians: Tensor, positions_and_radii: Tensor
    ) -> Losses:
        descriptors, *offsets = network(torch.cat([patches0, patches1]))
        descriptors0, descriptors1 = descriptors.chunk(2)
        ignored = losses.compute_neighbor_mask(positions_and_radii[:, :2], positions_and_radii[:, 2])
        result = {"description": losses.info_nce_loss(descriptors0, descriptors1, ignored, INVERSE_TEMPERATURE).mean()}
        if offsets:
            offsets0, offsets1 = offsets[0].chunk(2)
            result["offset"] = OFFSET_LOSS_WEIGHT * losses.offset_loss(offsets0, offsets1, residuals, jacobians)
        return result

    optimizer = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    return TrainingTask("descriptor", network, optimizer, create_sampler, compute_losses)
