"""The configuration of a model: everything but its weights. Training defines it and every backend follows it."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from runtime.core.constants import MAX_REFINEMENT_PATCH_SIZE


@dataclass(frozen=True)
class CornerHead:
    """The score map is the corner response of the frame. The model has no detector network."""


@dataclass(frozen=True)
class SoftmaxNmsHead:
    """The detector outputs N responses, N cosines, N sines and one weight per pixel, which two softmaxes merge."""

    scales: tuple[float, ...]  # the keypoint scale of each of the N layers
    window_size: int = 15  # of the spatial softmax, in pixels
    inverse_temperature: float = 3.0  # multiplies the logits of the spatial softmax
    layer_inverse_temperature: float = 100.0  # multiplies the logits of the softmax over layers


@dataclass(frozen=True)
class VotingHead:
    """The detector outputs dx, dy and a weight per window. Each window votes for its center plus (dx, dy)."""

    stride: int = 4  # between windows, in pixels
    origin: float = -0.5  # the x and y of the first window's center


Head = CornerHead | SoftmaxNmsHead | VotingHead


@dataclass(frozen=True)
class SelectionConfig:
    """How keypoints are selected from score maps."""

    threshold: float  # a local maximum must exceed this score
    nms_window_size: int = 5  # pixels
    border: int = 4  # the minimum distance from the edge of the score map, in pixels
    level_weights: tuple[float, ...] = (1.0,)  # the score multiplier of each pyramid level that is searched


@dataclass(frozen=True, eq=False)
class SamplingPattern:
    """The sample positions of a patch around its keypoint, and the normalization of its intensities."""

    samples: np.ndarray  # (P, 3) float32: dx and dy in frame pixels, and the pyramid level, at scale 1
    max_scale: float = 1.0  # keypoint scales are in [1, max_scale]. Each doubling samples the next pyramid level
    log_offset: float | None = 25.0  # intensity = 100 log(1 + gray / log_offset). None: intensity = gray
    variance_epsilon: float | None = 4.0  # patch = (patch - mean) / sqrt(variance + this). None: no normalization

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def octave_count(self) -> int:
        """The number of octaves that keypoint scales span."""
        return int(np.log2(self.max_scale)) + 1

    @cached_property
    def level_count(self) -> int:
        """The number of pyramid levels that sampling reads."""
        return max(int(self.samples[:, 2].max()) + self.octave_count, 1)

    @cached_property
    def intensity_lut(self) -> np.ndarray:
        """The (256,) float32 intensity of each gray level."""
        gray = np.arange(256)
        intensities = gray if self.log_offset is None else 100 * np.log1p(gray / self.log_offset)
        return intensities.astype(np.float32)


_POSITIVE_MATCHING_FIELDS = (
    "reference_image_area",
    "window_probe_count",
    "rotation_query_count",
    "rotation_candidate_count",
    "tilt_factor",
    "max_seed_count",
    "seed_radius_px",
    "irls_scales_px",
    "max_guide_match_count",
    "refinement_patch_size",
    "refinement_blur_sigma_px",
    "refinement_iteration_count",
)


@dataclass(frozen=True)
class MatchingConfig:
    """The thresholds of the matching pipeline. A bundle stores them, and every implementation reads them from there.

    A ratio is the descriptor distance to the nearest neighbor over that to the second-nearest. Pixel values hold for
    images of up to `reference_image_area` pixels, and grow with the square root of a larger area.

    Raises:
        ValueError: a field has the wrong type or is out of range.
    """

    use_guided_matching: bool = False  # run the guided search and the refinement
    reference_image_area: int = 640 * 480

    # Search
    distinctive_ratio: float = 0.7  # a match below this ratio is distinctive
    min_second_similarity: float = 0.55  # the lower bound of the second-nearest cosine in a windowed search
    window_probe_count: int = 64  # the keypoints that are also searched without their window, to check the windows
    map_max_ratio: float = 0.7  # the ratio test for keypoints that share no image

    # Static matches, which an overlay gives as well as a fixed camera
    static_radius_px: float = 1.5  # a match is static up to this |dx| and |dy|
    static_match_weight: float = 0.4  # what a static match counts toward skipping the vote, the retry or the verifier
    max_rotation_margin: int = 16  # a rotation must gain one inlier per static inlier, up to this number

    # Rotation vote
    skip_rotation_min_fraction: float = 0.2  # skip it if this fraction of the keypoints match distinctively upright
    rotation_query_count: int = 128  # the strongest keypoints of image 0, which vote
    rotation_candidate_count: int = 512  # the strongest keypoints of image 1, with which they are compared
    rotation_inverse_temperature: float = 20.0  # a vote is softmax(this x the query's highest cosine per sector)

    # Retry with tilted sampling patterns
    tilt_count: int = 0  # the number of tilt directions; 0 disables the retry
    tilt_factor: float = 2.0  # the ratio between the axes of a tilted pattern
    tilt_min_match_count: int = 8  # skip it with fewer inliers, as the images are then unrelated
    skip_tilt_min_fraction: float = 0.08  # and if this fraction of the keypoints are inliers

    # Verifier
    skip_verifier_min_matches: int = 16  # skip it with this many distinctive matches
    verifier_weight: float = 0.3  # a match with probability 0 has its ratio raised by this fraction

    # Consensus
    max_seed_count: int = 256  # the matches of lowest ratio, to which local affine motions are fitted
    seed_radius_px: float = 56.0  # the weight of a seed falls steeply beyond this distance
    irls_scales_px: tuple[float, ...] = (12.0, 4.0)  # per iteration, the residual that leaves a seed 1/4 of its weight
    min_seed_weight: float = 0.01  # the total weight of seeds below which a motion is unsupported
    inlier_tolerance_px: float = 2.2  # the maximum residual on a smooth surface
    local_residual_weight: float = 0.7  # the tolerance grows by this x the mean residual of the neighboring seeds
    tolerance_growth_rate: float = 14.0  # the tolerance is multiplied by exp(rate x (tolerance_growth_ratio - ratio))
    tolerance_growth_ratio: float = 0.92  # for ratios below this
    always_accept_ratio: float = 0.7  # a match below this ratio is an inlier at any residual
    unsupported_max_ratio: float = 0.8  # a match with an unsupported motion is an inlier below this ratio

    # Guided search
    max_guide_match_count: int = 512  # the evenly spaced inliers from which positions are predicted
    max_local_residual_px: float = 2.5  # no position is predicted where their mean residual is larger
    guided_search_radius_px: float = 4.5  # around the predicted position, before refinement
    guided_inlier_radius_px: float = 2.2  # around the predicted position, for the final point
    guided_min_similarity: float = 0.25  # the minimum cosine of a guided match

    # Refinement. Its pixels are those of the frame that shows the scene smaller
    refinement_patch_size: int = 7  # samples per side
    refinement_spacing_px: float = 1.6  # between samples
    refinement_blur_sigma_px: float = 0.6  # of the Gaussian filter on both frames
    refinement_iteration_count: int = 3
    refinement_damping: float = 2e-3  # added to the shift's Hessian, so that no point slides along an edge
    refinement_affine_damping: float = 0.15  # the same for the error of the local affine; higher trusts it more
    refinement_max_shift: float = 3.0  # in samples; a point that would move further stays on its keypoint
    refinement_min_correlation: float = 0.6  # as does one whose patches correlate less

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            numbers = np.atleast_1d(value)
            default = np.asarray(field.default)
            if numbers.dtype.kind not in ("i", default.dtype.kind) or np.ndim(value) != default.ndim:
                raise ValueError(f"{field.name} must have the type of {field.default!r}, got {value!r}")
            if not (np.isfinite(numbers) & (numbers >= 0)).all():
                raise ValueError(f"{field.name} must be finite and not negative, got {value!r}")
            if field.name in _POSITIVE_MATCHING_FIELDS and not (numbers.size and numbers.all()):
                raise ValueError(f"{field.name} must be positive, got {value!r}")
        if self.refinement_patch_size > MAX_REFINEMENT_PATCH_SIZE:
            raise ValueError(
                f"refinement_patch_size must be at most {MAX_REFINEMENT_PATCH_SIZE}, got {self.refinement_patch_size}"
            )


@dataclass(frozen=True)
class ModelConfig:
    """The stages of a model, and the parameters of each."""

    head: Head
    selection: SelectionConfig
    pattern: SamplingPattern
    descriptor_dim: int = 128
    sector_count: int = 1  # a rotation by 360 / sector_count degrees shifts a descriptor by dim / sector_count elements
    verifier_pattern: SamplingPattern | None = None
    matching: MatchingConfig = MatchingConfig()

    @property
    def requires_frame(self) -> bool:
        """Whether matching reads the pixels of the two frames, if the features have them."""
        return self.verifier_pattern is not None or self.matching.use_guided_matching or self.matching.tilt_count > 0

    @cached_property
    def tilted_patterns(self) -> tuple[SamplingPattern, ...]:
        """`pattern` stretched at constant area, along each of `matching.tilt_count` directions."""
        patterns = []
        for angle in np.linspace(0, np.pi, self.matching.tilt_count, endpoint=False):
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            stretch = rotation @ np.diag(self.matching.tilt_factor ** np.array([0.5, -0.5])) @ rotation.T
            samples = self.pattern.samples.copy()
            samples[:, :2] = samples[:, :2] @ stretch
            patterns.append(replace(self.pattern, samples=samples))
        return tuple(patterns)
