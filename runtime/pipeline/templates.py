"""The search for a crop or a template in a much larger image.

`max_side` downscales only the larger image, and `max_keypoints` leaves it few keypoints where the template lies. So a
weak match is repeated with the larger image at the scale and the keypoint density of the smaller one.
"""

import math
from dataclasses import replace

from runtime.bundle import Bundle
from runtime.core.features import Features
from runtime.core.frame import compute_downscaled_shape
from runtime.core.options import MAX_KEYPOINTS, MatcherOptions

MIN_AREA_RATIO = 2.0  # of the larger image to the smaller one
MIN_MATCHED_FRACTION = 0.4  # of the smaller image's keypoints; with fewer matches the search is repeated
MAX_SEARCH_SIDE = 8192


def get_search_options(
    bundle: Bundle, options: MatcherOptions, template: Features, image: Features, match_count: int
) -> MatcherOptions | None:
    """Return the options with which to extract `image` again to find `template`, or None if there is no need."""
    area_ratio = math.prod(image.image_size) / math.prod(template.image_size)
    if area_ratio < MIN_AREA_RATIO or match_count >= MIN_MATCHED_FRACTION * len(template):
        return None
    max_keypoints = min(max(round(len(template) * area_ratio), options.max_keypoints), MAX_KEYPOINTS)
    max_side = options.max_side
    # A detector network keeps max_side, which bounds its memory and its TensorRT profile.
    if max_side is not None and not bundle.has_graph("detector"):
        template_scale = max(compute_downscaled_shape(template.image_size, max_side)) / max(template.image_size)
        max_side = max(min(round(max(image.image_size) * template_scale), MAX_SEARCH_SIDE), max_side)
    # Without spreading, regions of higher contrast would take the keypoints of a low-contrast template.
    return replace(options, max_keypoints=max_keypoints, max_side=max_side, spread=True)
