"""Renewal of the templates and the descriptors of visible tracks."""

import math

from numpy import float32

from runtime.backends.cpu.compiler import (
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.template_alignment import (
    copy_template,
    measure_cornerness,
)
from runtime.backends.cpu.kernels.tracking.alignment import KEYPOINT_RADIUS_PX
from runtime.backends.cpu.kernels.tracking.grid import find_nearest_track
from runtime.backends.cpu.kernels.tracking.levels import get_level, is_window_inside, measure_level_cornerness, to_level
from runtime.backends.cpu.kernels.tracking.points import IDENTITY, get_affine, get_point, set_row
from runtime.backends.cpu.kernels.tracking.state import copy_description

_MAX_STRETCH = 1.4  # a template that its warp stretches by more is outdated
_RENEWAL_STRETCH = 1.1  # above this, it is outdated if its correlation is below _RENEWAL_CORRELATION
_RENEWAL_CORRELATION = 0.95
_MIN_RENEWAL_CORRELATION = 0.88  # a lower one suggests an occlusion, so the template is kept
_RENEWAL_ZOOM_SLOPE = 6.0  # that minimum falls by this x the frame's change of scale, which alters appearance too
_MIN_RENEWAL_SHARPNESS = 0.7  # the new template needs this fraction of the old one's cornerness, or it is blurred


@kernel
def renew_template(frame, images, state, slot):
    level = state.levels[slot]
    x, y = to_level(frame, level, get_point(state.features.keypoints, slot))
    set_row(state.origins, slot, copy_template(get_level(images, level), x, y, state.templates[slot]))
    state.cornernesses[slot] = measure_cornerness(get_level(images, level), x, y)
    set_row(state.warps, slot, IDENTITY)


@inline_kernel
def _compute_stretch(warp):
    """Return the largest factor by which `warp` lengthens or shortens a vector."""
    conformal = math.sqrt((warp[0] + warp[3]) ** 2 + (warp[2] - warp[1]) ** 2) / 2
    anticonformal = math.sqrt((warp[0] - warp[3]) ** 2 + (warp[2] + warp[1]) ** 2) / 2
    return max(conformal + anticonformal, 1 / max(conformal - anticonformal, 1e-6))


@kernel
def is_renewal_due(frame, images, state, slot, correlation, zoom):
    """Return whether a change of viewpoint has outdated a template. Blur and occlusion must not replace it."""
    stretch = _compute_stretch(get_affine(state.warps, slot))
    is_outdated = stretch > _MAX_STRETCH or (stretch > _RENEWAL_STRETCH and correlation < _RENEWAL_CORRELATION)
    level = state.levels[slot]
    point = get_point(state.features.keypoints, slot)
    is_unoccluded = correlation > _MIN_RENEWAL_CORRELATION - _RENEWAL_ZOOM_SLOPE * abs(zoom - 1)
    if not is_outdated or not is_unoccluded or not is_window_inside(frame, images, level, point):
        return False
    min_cornerness = _MIN_RENEWAL_SHARPNESS * state.cornernesses[slot] / stretch**2
    return measure_level_cornerness(frame, images, level, point) > min_cornerness


@kernel
def renew_descriptors(frame, state, grid):
    """Give each visible track the description of the strongest keypoint on it, if there is one."""
    features = frame.features
    for row in range(len(features.keypoints)):
        radius = min(float32(KEYPOINT_RADIUS_PX) * features.sizes[row], grid.cell_size)
        slot = find_nearest_track(grid, state.features.keypoints, get_point(features.keypoints, row), radius)
        if slot >= 0 and not state.is_detected[slot]:
            copy_description(features, row, state.features, slot)
            state.is_detected[slot] = True
