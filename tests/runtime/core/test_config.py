"""Validation of a model's configuration."""

import pytest

from runtime.core.config import MatchingConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_seed_count", 0),
        ("max_seed_count", 2.5),
        ("tilt_count", -1),
        ("seed_radius_px", float("nan")),
        ("seed_radius_px", "56"),
        ("seed_radius_px", (56.0,)),
        ("irls_scales_px", ()),
        ("refinement_patch_size", 17),
    ],
)
def test_invalid_matching_field_is_rejected_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        MatchingConfig(**{name: value})
