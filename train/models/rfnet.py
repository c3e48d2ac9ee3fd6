"""`rfnet`: RF-Det and its descriptor, trained alternately."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.core.config import MatchingConfig, ModelConfig, SelectionConfig, SoftmaxNmsHead
from runtime.core.keypoints import Keypoints
from runtime.errors import InputError
from train import dense, losses
from train.blob_teacher import compute_teacher_losses, detect_blobs
from train.data.batches import Sampler, SamplerFactory
from train.data.correspondences import (
    SCENE_SPACING_PX,
    Correspondences,
    detect_corners,
    sample_batch,
    sample_patch_pairs,
)
from train.data.seeded_source import SeededSource, SlidingWindowCache
from train.data.view_batches import create_view_batch_sampler
from train.data.view_pairs import AugmentationConfig
from train.models.model import Model
from train.networks.rfnet import PATCH_SIZE, L2Net, RfDet
from train.ops.heads import ScoreMaps, softmax_nms
from train.ops.patches import create_grid_pattern
from train.settings import Settings, define_setting
from train.task import Losses, TrainingTask, build_schedule

SELECTION = SelectionConfig(threshold=1e-4, border=8)
SCORE_LOSS_WEIGHT = 1000.0  # relative to the patch loss
PIXELS_PER_KEYPOINT = 150  # the paper's K = 512 at 320x240
CONTEXT_PX = 40  # a view extends this far beyond the detector's input, for the patches near its edge
SNAP_RADIUS_PX = 2
ANGLE_TOLERANCE = math.radians(30)
LOG_SCALE_TOLERANCE = 0.35
MIN_POSITIVE_AGREEMENT = 0.5  # patches whose scales and angles agree less are no positives for the descriptor
SHADOW_PROBABILITY = 0.12
INFO_NCE_INVERSE_TEMPERATURE = 16.0
WARMED_UP_LR_SCALE = 0.3  # after the descriptor's warm-up, both networks need smaller steps
WARMUP_AUGMENTATION = AugmentationConfig(max_rotation_degrees=20, occlusion_probability=0)
WARMUP_VIEW_SIZE = (320, 240)
WARMUP_WINDOW_SIZE = 16  # view pairs


@dataclass(frozen=True)
class RfNetSettings(Settings):
    """Adds RF-Net's settings. The view size is that of the detector's input."""

    depth: int = define_setting("depth", 10, minimum=1, maximum=16, network="detector")
    detector_stride: int = define_setting("stride", 1, minimum=1, maximum=2, network="detector")
    is_oriented: bool = define_setting("oriented", True)
    neighbor_mask_px: float = define_setting("neighbour_mask", 5.0)
    magnification: float = define_setting("magnification", 10.0, minimum=1, maximum=64)  # patch side / s_n
    detector_learning_rate: float = define_setting("detector_rate", 1e-2)
    descriptor_warmup_fraction: float = define_setting("descriptor_alone", 0.45, maximum=1)
    detector_warmup_fraction: float = define_setting("detector_alone", 0.15, maximum=1)
    descriptor_width: int = define_setting("descriptor_width", 32, minimum=1, maximum=256, network="descriptor")
    has_response_affine: bool = define_setting("response_affine", True, network="detector")
    layer_inverse_temperature: float = define_setting("layer_inverse_temperature", 100.0)
    descriptor_step_count: int = define_setting("descriptor_steps", 2, minimum=1)  # per detector step
    view_pair_count: int = define_setting("view_pairs", 1, minimum=1)  # per step
    log_zoom_std: float = define_setting("zoom", 0.3)
    log_anisotropy_std: float = define_setting("stretch", 0.33)
    full_rotation_probability: float = define_setting("full_rotation_probability", 0.0, maximum=1)
    orientation_weight: float = define_setting("orientation_weight", 0.0)
    scale_weight: float = define_setting("scale_weight", 0.0)
    teacher_weight: float = define_setting("teacher_weight", 0.0)
    agreement_weight: float = define_setting("agreement_weight", 0.0, maximum=1)
    info_nce_weight: float = define_setting("info_nce_weight", 0.0)
    correlation_weight: float = define_setting("correlation_weight", 0.0)


class _Detections(NamedTuple):
    """Corresponding keypoints. Row i starts from the other view's peaks, warped into view i."""

    outputs: Tensor  # (B, 3N + 1, H, W) of the detector
    maps: ScoreMaps  # (B, H, W)
    is_visible: Tensor  # (B, H, W)
    peaks: Tensor  # (B, K, 2) of the other view's warped score map
    is_valid: Tensor  # (B, K)
    indices: Tensor  # (B, 2K): for each peak the nearby maximum of view i, then the same for the other view's peaks
    rotations: Tensor  # (B, K) radians from view i to the other view
    log_zooms: Tensor  # (B, K)
    agreements: Tensor  # (B, K) in [0, 1]; 1 if the two predicted scales and angles follow the warp exactly


class RfNetModel(Model):
    """RF-Det and L2-Net.

    Args:
        settings: The hyperparameters.

    Raises:
        InputError: the fractions of the steps add up to more than 1.
    """

    name = "rfnet"
    defaults = RfNetSettings(
        step_count=30_000,
        learning_rate=5e-3,
        batch_size=192,
        view_width=224,
        view_height=224,
        detector_stride=2,
        magnification=12.0,
        detector_learning_rate=5e-3,
        descriptor_warmup_fraction=0.0,
        descriptor_width=16,
        has_response_affine=False,
        layer_inverse_temperature=300.0,
        descriptor_step_count=5,
        view_pair_count=2,
        log_zoom_std=0.5,
        log_anisotropy_std=0.55,
        full_rotation_probability=0.5,
        orientation_weight=2.0,
        scale_weight=1.0,
        teacher_weight=0.8,
        agreement_weight=0.8,
        info_nce_weight=1.0,
        correlation_weight=1.0,
    )
    presets: ClassVar = {
        "paper": {
            "steps": 600_000,
            "width": 320,
            "height": 240,
            "stride": 1,
            "magnification": 10,
            "layer_inverse_temperature": 100,
            "view_pairs": 1,
            "batch": 512,
            "rate": 0.1,
            "detector_rate": 0.1,
            "descriptor_width": 32,
            "descriptor_steps": 2,
            "detector_alone": 0,
            "full_rotation_probability": 0,
            "orientation_weight": 0,
            "scale_weight": 0,
            "teacher_weight": 0,
            "agreement_weight": 0,
            "info_nce_weight": 0,
            "correlation_weight": 0,
        }
    }
    settings: RfNetSettings
    detector: RfDet

    def __init__(self, settings: RfNetSettings) -> None:
        total_fraction = settings.descriptor_warmup_fraction + settings.detector_warmup_fraction
        if total_fraction > 1:
            raise InputError(f"descriptor_alone + detector_alone must be at most 1, got {total_fraction:g}")
        scales = tuple((3 + 2 * layer) / 3 for layer in range(settings.depth))  # each receptive field over the first
        self._head = SoftmaxNmsHead(scales, layer_inverse_temperature=settings.layer_inverse_temperature)
        spacing = 3 * settings.magnification / PATCH_SIZE
        pattern = create_grid_pattern(PATCH_SIZE, spacing, max_scale=scales[-1], log_offset=None)
        descriptor = L2Net(settings.descriptor_width)
        detector = RfDet(settings.depth, settings.is_oriented, settings.has_response_affine, settings.detector_stride)
        config = ModelConfig(self._head, SELECTION, pattern, matching=MatchingConfig(use_guided_matching=True))
        super().__init__(settings, config, descriptor, detector)

    def create_schedule(self) -> list[TrainingTask]:
        """Return each network's warm-up, then `descriptor_step_count` descriptor steps per detector step."""
        settings = self.settings

        def create_task(
            name: str, lr_scale: float, create_sampler: SamplerFactory, compute_losses: Callable[..., Losses]
        ) -> TrainingTask:
            network = self.get_submodule(name.removesuffix("_alone"))
            learning_rate = settings.detector_learning_rate if network is self.detector else settings.learning_rate
            optimizer = torch.optim.Adam(network.parameters(), lr_scale * learning_rate, fused=True)
            return TrainingTask(name, network, optimizer, create_sampler, compute_losses)

        create_sampler = partial(self._create_view_sampler, settings.full_rotation_probability)
        # Under mostly small rotations, a constant orientation is a local minimum, which the warm-up must avoid.
        create_warmup_sampler = partial(self._create_view_sampler, 1.0 if settings.full_rotation_probability else 0.0)
        descriptor_warmup = create_task("descriptor_alone", 1, self._create_corner_sampler, self._compute_corner_losses)
        detector_warmup = create_task("detector_alone", 1, create_warmup_sampler, self._compute_warmup_losses)
        lr_scale = WARMED_UP_LR_SCALE if settings.descriptor_warmup_fraction else 1
        descriptor = create_task("descriptor", lr_scale, create_sampler, self._compute_descriptor_losses)
        detector = create_task("detector", lr_scale, create_sampler, self._compute_detector_losses)
        phases = [
            (descriptor_warmup, settings.descriptor_warmup_fraction),
            (detector_warmup, settings.detector_warmup_fraction),
        ]
        return build_schedule(settings.step_count, phases, [descriptor] * settings.descriptor_step_count + [detector])

    def _create_view_sampler(self, full_rotation_probability: float, source: SeededSource) -> Sampler:
        settings = self.settings
        augmentation = AugmentationConfig(
            log_zoom_std=settings.log_zoom_std,
            log_anisotropy_std=settings.log_anisotropy_std,
            occlusion_probability=0,
            shadow_probability=SHADOW_PROBABILITY,
            full_rotation_probability=full_rotation_probability,
        )
        size = (settings.view_width + 2 * CONTEXT_PX, settings.view_height + 2 * CONTEXT_PX)
        sample_views = create_view_batch_sampler(source, size, augmentation, settings.view_pair_count)
        to_view = np.array([[1, 0, CONTEXT_PX], [0, 1, CONTEXT_PX], [0, 0, 1]], np.float32)

        def sample_batch(batch_index: int) -> list[np.ndarray]:
            """Return the views, and homographies in the coordinates of the detector's input."""
            views, homographies = sample_views(batch_index)
            return [views, np.linalg.inv(to_view) @ homographies @ to_view]

        return sample_batch

    def _create_corner_sampler(self, source: SeededSource) -> Sampler:
        """Create a sampler of upright patches of random scales, around corners of view 0 and their warped positions."""
        max_scale = self.config.pattern.max_scale
        batch_size = self.settings.batch_size

        def generate_correspondences(index: int) -> Correspondences:
            rng = source.create_rng("corners", index)
            pair = source.data.sample_view_pair(rng, WARMUP_VIEW_SIZE, WARMUP_AUGMENTATION)
            corners = detect_corners(pair.image0).points
            warped_points, is_visible = pair.warp_points(corners)
            rows = rng.permutation(np.flatnonzero(is_visible))[:batch_size]
            scales0 = rng.uniform(0.4, 1, len(rows)) * max_scale
            scales1 = (scales0 * np.exp(rng.normal(0, 0.12, len(rows)))).clip(1, max_scale)
            points1 = warped_points[rows] + rng.normal(0, 0.8, (len(rows), 2))
            keypoints0 = Keypoints.upright(corners[rows])._replace(scales=scales0.clip(1))
            keypoints1 = keypoints0._replace(points=points1, scales=scales1)
            return sample_patch_pairs(pair, keypoints0, keypoints1, self.config.pattern)

        cache = SlidingWindowCache(generate_correspondences, WARMUP_WINDOW_SIZE)
        return lambda index: sample_batch(source.create_rng("batch", index), cache, index, batch_size, 1)

    def _compute_corner_losses(
        self, patches0: Tensor, patches1: Tensor, residuals: Tensor, jacobians: Tensor, positions_and_radii: Tensor
    ) -> Losses:
        points = positions_and_radii[:, :2]
        return self._compute_description_losses(patches0, patches1, points, torch.ones_like(points[:, 0]))

    def _compute_warmup_losses(self, views: Tensor, homographies: Tensor) -> Losses:
        return self._compute_map_losses(views, self._detect_pairs(views, homographies))

    def _compute_detector_losses(self, views: Tensor, homographies: Tensor) -> Losses:
        detections = self._detect_pairs(views, homographies)
        patches0, patches1, _, is_valid = self._sample_patch_pairs(views, detections, detections.is_valid)
        descriptors0, descriptors1 = self.descriptor(torch.cat([patches0, patches1]))[0].chunk(2)
        patch_loss = losses.compute_weighted_mean(losses.patch_loss(descriptors0, descriptors1), is_valid)
        return self._compute_map_losses(views, detections) | {"patch": patch_loss}

    def _compute_descriptor_losses(self, views: Tensor, homographies: Tensor) -> Losses:
        with torch.no_grad():
            detections = self._detect_pairs(views, homographies)
            min_agreement = MIN_POSITIVE_AGREEMENT * self.settings.agreement_weight
            is_positive = detections.is_valid & (detections.agreements >= min_agreement)
            patches0, patches1, points, is_valid = self._sample_patch_pairs(views, detections, is_positive)
        return self._compute_description_losses(patches0, patches1, points, is_valid)

    def _compute_description_losses(
        self, patches0: Tensor, patches1: Tensor, points: Tensor, is_valid: Tensor
    ) -> Losses:
        settings = self.settings
        [descriptors] = self.descriptor(torch.cat([patches0, patches1]))
        descriptors0, descriptors1 = descriptors.chunk(2)
        with torch.autocast(points.device.type, enabled=False):
            ignored = losses.compute_neighbor_mask(points, settings.neighbor_mask_px)
            hinge_losses = losses.hardest_negative_loss(descriptors0, descriptors1, ignored)
            info_nce_losses = losses.info_nce_loss(descriptors0, descriptors1, ignored, INFO_NCE_INVERSE_TEMPERATURE)
            return {
                "description": losses.compute_weighted_mean(hinge_losses, is_valid),
                "info_nce": settings.info_nce_weight * losses.compute_weighted_mean(info_nce_losses, is_valid),
                "correlation": settings.correlation_weight * losses.correlation_loss(descriptors),
            }

    def _detect_pairs(self, views: Tensor, homographies: Tensor) -> _Detections:
        """Run the detector, and pair the peaks of each view with positions in the other one."""
        outputs = self.detector(views[:, None, CONTEXT_PX:-CONTEXT_PX, CONTEXT_PX:-CONTEXT_PX].float())
        shape = outputs.shape[2:]
        with torch.autocast(views.device.type, enabled=False):
            maps = softmax_nms(outputs, self._head)
            assert maps.scale is not None and maps.angle is not None
            scores = maps.score.detach()
            warped_pixels, is_visible = dense.warp_pixel_grid(shape, homographies, SELECTION.border)
            warped_scores = dense.sample_images(dense.swap_views(scores), warped_pixels).view_as(scores)
            peak_count = shape.numel() // PIXELS_PER_KEYPOINT
            peaks, is_peak = dense.find_peaks(warped_scores * is_visible, SELECTION, peak_count)
            is_valid = is_peak & dense.limit_to_visible_fraction(is_visible, peak_count)
            other_peaks = dense.swap_views(dense.warp_points(peaks, homographies))
            indices = dense.snap_to_maxima(scores, torch.cat([peaks, other_peaks], 1), SNAP_RADIUS_PX)
            rotations, log_zooms = dense.compute_local_similarity(peaks, homographies)
            log_scales0, log_scales1 = _gather_pairs(maps.scale.detach().log(), indices)
            angles0, angles1 = _gather_pairs(maps.angle.detach(), indices)
            scale_errors = (log_scales1 - log_scales0 - log_zooms) / LOG_SCALE_TOLERANCE
            angle_errors = ((angles1 - angles0 - rotations + math.pi) % math.tau - math.pi) / ANGLE_TOLERANCE
            agreements = (-(scale_errors.square() + angle_errors.square()) / 2).exp()
        return _Detections(outputs, maps, is_visible, peaks, is_valid, indices, rotations, log_zooms, agreements)

    def _compute_map_losses(self, views: Tensor, detections: _Detections) -> Losses:
        """Compute the score loss, and the direct supervision of scale and orientation."""
        settings = self.settings
        is_valid = detections.is_valid
        with torch.autocast(views.device.type, enabled=False):
            amplitudes = is_valid * (1 - settings.agreement_weight * (1 - detections.agreements))
            score_loss = losses.score_loss(detections.maps.score, detections.peaks, amplitudes, detections.is_visible)

            outputs = torch.stack(_gather_pairs(detections.outputs[:, :-1], detections.indices))
            responses, cosines, sines = outputs.mT.chunk(3, -1)  # each (2, B, K, N)
            log_probabilities = (self._head.inverse_temperature * responses).log_softmax(-1)
            probabilities = log_probabilities.exp()
            directions = torch.stack([(probabilities * cosines).sum(-1), (probabilities * sines).sum(-1)], -1)
            orientation_losses = losses.orientation_loss(directions[0], directions[1], detections.rotations)
            log_scales = dense.create_constant(self._head.scales, views.device).log()
            scale_losses = losses.scale_loss(probabilities[0], probabilities[1], log_scales, detections.log_zooms)
            # Most peaks of a smooth view are noise, so each counts by its score.
            peak_scores = torch.stack(_gather_pairs(detections.maps.score.detach(), detections.indices))[1]
            weights = (
                is_valid * peak_scores / (peak_scores + losses.compute_weighted_mean(peak_scores, is_valid) + 1e-9)
            )
            map_losses = {
                "score": SCORE_LOSS_WEIGHT * score_loss,
                "orientation": settings.orientation_weight * losses.compute_weighted_mean(orientation_losses, weights),
                "scale": settings.scale_weight * losses.compute_weighted_mean(scale_losses, weights),
            }
            if settings.teacher_weight:
                blobs = detect_blobs(
                    views, [settings.detector_stride * scale for scale in self._head.scales], CONTEXT_PX
                )
                teacher_losses = compute_teacher_losses(blobs, detections.outputs, self._head)
                map_losses |= {name: settings.teacher_weight * loss for name, loss in teacher_losses.items()}
        return map_losses

    def _sample_patch_pairs(
        self, views: Tensor, detections: _Detections, is_usable: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Select up to `batch_size` rows of the first view of each pair: the usable ones first, then the strongest.

        Returns:
            The (M, P) patches of each view, (M, 2) positions for the neighbor mask, and the (M,) `is_usable`.
        """
        pair_count = len(views) // 2
        peak_count = is_usable.shape[1]
        maps = detections.maps
        assert maps.scale is not None and maps.angle is not None
        with torch.autocast(views.device.type, enabled=False):
            indices0, indices1 = detections.indices.chunk(2, 1)
            indices = torch.cat([indices0[:pair_count], indices1[pair_count:]])
            points = dense.convert_to_points(indices, self.settings.view_width) + CONTEXT_PX
            scales = maps.scale.flatten(1).gather(1, indices)
            angles = maps.angle.flatten(1).gather(1, indices)
            patches = dense.sample_grid_patches(views, self.config.pattern, points, scales, angles)
            is_usable = is_usable[:pair_count]
            priorities = is_usable * peak_count - torch.arange(peak_count, device=views.device)
            rows = priorities.flatten().topk(min(self.settings.batch_size, priorities.numel())).indices
            patches0, patches1 = (half.flatten(0, 1).index_select(0, rows) for half in patches.chunk(2))
            positions = points[:pair_count].flatten(0, 1)[rows] + SCENE_SPACING_PX * (rows // peak_count)[:, None]
        return patches0, patches1, positions, is_usable.flatten()[rows]


def _gather_pairs(maps: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, ..., K) values of (B, ..., H, W) `maps` at both ends of the correspondences of `_Detections`."""
    values0, values1 = dense.gather_pixels(maps, indices).chunk(2, -1)
    return values0, dense.swap_views(values1)
