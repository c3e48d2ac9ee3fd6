"""The thresholds of the matching kernels."""

from numpy import bool_, float32, int64

from runtime.backends.cpu.compiler import Array, entry_point, struct
from runtime.core.constants import MAX_REFINEMENT_PATCH_SIZE


@struct
class MatchingConfig:
    """`runtime.core.config.MatchingConfig`, which documents the fields. They are the manifest's "matching" keys."""

    use_guided_matching: bool_
    reference_image_area: int64
    distinctive_ratio: float32
    min_second_similarity: float32
    window_probe_count: int64
    map_max_ratio: float32
    static_radius_px: float32
    static_match_weight: float32
    max_rotation_margin: int64
    skip_rotation_min_fraction: float32
    rotation_query_count: int64
    rotation_candidate_count: int64
    rotation_inverse_temperature: float32
    tilt_count: int64
    tilt_factor: float32
    tilt_min_match_count: int64
    skip_tilt_min_fraction: float32
    skip_verifier_min_matches: int64
    verifier_weight: float32
    max_seed_count: int64
    seed_radius_px: float32
    irls_scales_px: Array(float32, None)
    min_seed_weight: float32
    inlier_tolerance_px: float32
    local_residual_weight: float32
    tolerance_growth_rate: float32
    tolerance_growth_ratio: float32
    always_accept_ratio: float32
    unsupported_max_ratio: float32
    max_guide_match_count: int64
    max_local_residual_px: float32
    guided_search_radius_px: float32
    guided_inlier_radius_px: float32
    guided_min_similarity: float32
    refinement_patch_size: int64
    refinement_spacing_px: float32
    refinement_blur_sigma_px: float32
    refinement_iteration_count: int64
    refinement_damping: float32
    refinement_affine_damping: float32
    refinement_max_shift: float32
    refinement_min_correlation: float32


@entry_point
def is_valid_config(config: MatchingConfig) -> bool_:
    """Return whether the fields of `config` that determine array sizes are in range. Other kernels require this."""
    min_count = min(
        config.window_probe_count,
        config.rotation_query_count,
        config.rotation_candidate_count,
        config.max_seed_count,
        config.max_guide_match_count,
        config.refinement_patch_size,
        config.refinement_iteration_count,
        len(config.irls_scales_px),
    )
    return min_count >= 1 and config.tilt_count >= 0 and config.refinement_patch_size <= MAX_REFINEMENT_PATCH_SIZE
