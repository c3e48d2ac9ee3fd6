"""The extraction pipeline, as Python and C++ call it.

For a corner head and a polar network, `extract_features` does everything. Other models call the
stages, with their ONNX graphs in between:

    load_frame
    add_corner_peaks, or for each level: copy_level, the detector, a function of `heads`, add_map_peaks
    select_keypoints
    describe_keypoints, or for each batch: sample_patches, the descriptor
    apply_offsets

A function that returns a bool or a count returns False or -1, and does nothing, if its arguments do not fit the plan.
"""

from numpy import bool_, float32, int64, rint, uint8, uint32

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels import sampling
from runtime.backends.cpu.kernels.corners import TILE_HEIGHT, TILE_WIDTH, compute_corner_tile
from runtime.backends.cpu.kernels.descriptor import BATCH_SIZE, BUFFER_BYTES, PolarNetwork, run_network
from runtime.backends.cpu.kernels.pyramid import (
    allocate_pyramid,
    build_pyramid,
    divide_up,
    estimate_min_contrast,
    get_level_shape,
)
from runtime.backends.cpu.kernels.sampling import Sampler, SamplingPattern, Transform
from runtime.backends.cpu.kernels.selection import peaks, top_k
from runtime.backends.cpu.kernels.selection.keys import MAX_FRAME_SIDE, MAX_LEVEL_COUNT
from runtime.backends.cpu.kernels.selection.peaks import MAX_WINDOW_SIZE
from runtime.backends.cpu.kernels.selection.selector import (
    Keypoints,
    ScoreMaps,
    SelectionConfig,
    Selector,
    allocate_selector,
    reset_selector,
)
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for

KEYPOINTS_PER_TASK = 4 * BATCH_SIZE


@struct
class Model:
    """The stages that the core runs. `selection.level_weights` and `network.shape.widths` may be empty."""

    pattern: SamplingPattern
    selection: SelectionConfig
    network: PolarNetwork


@struct
class Plan:
    """The extraction from frames of one size. It serves one thread at a time."""

    model: Model
    pool: ThreadPool
    height: int64
    width: int64
    max_keypoints: int64  # of a selection. Any number of points can be described
    cell_size: int64  # 0 for no spreading
    workspace: MutableArray(uint8, None)  # of at least `get_workspace_size` bytes, and aligned to 64


@struct
class _Workspace:
    sampler: Sampler
    selector: Selector
    offsets: MutableArray(float32, None, 2)
    patches: MutableArray(float32, None, BATCH_SIZE, None)  # per thread
    network_buffers: MutableArray(uint8, None, BUFFER_BYTES)  # per thread
    size: int64


@inline_kernel
def _count_levels(model):
    return max(sampling.count_pattern_levels(model.pattern), len(model.selection.level_weights))


@kernel
def _get_workspace(plan):
    model = plan.model
    thread_count = plan.pool.thread_count
    arena = Arena(plan.workspace, 0)
    pyramid = allocate_pyramid(arena, plan.height, plan.width, _count_levels(model), model.pattern.log_offset)
    sampler = sampling.allocate_sampler(arena, model.pattern, pyramid, thread_count)
    offsets = allocate(arena, float32, (plan.max_keypoints, 2))
    patches = allocate(arena, float32, (thread_count, BATCH_SIZE, len(model.pattern.samples)))
    network_buffers = allocate(arena, uint8, (thread_count, BUFFER_BYTES))
    selector = allocate_selector(arena, model.selection, pyramid, plan.max_keypoints, plan.cell_size, thread_count)
    return _Workspace(sampler, selector, offsets, patches, network_buffers, arena.size)


@entry_point
def is_model_supported(model: Model) -> bool_:
    """Return whether the kernels can run `model`.

    The NMS window must be odd, from 3 to MAX_WINDOW_SIZE, and fit the border. The level weights must be positive, and
    the pattern finite and not empty. At most MAX_LEVEL_COUNT levels may be read.
    """
    window_size = model.selection.nms_window_size
    is_supported = 3 <= window_size <= MAX_WINDOW_SIZE and window_size % 2 == 1
    is_supported &= window_size // 2 <= model.selection.border <= MAX_FRAME_SIDE
    for weight in model.selection.level_weights:
        is_supported &= 0 < weight < 1e30
    samples = model.pattern.samples
    for index in range(len(samples)):
        is_supported &= abs(samples[index, 0]) + abs(samples[index, 1]) + abs(samples[index, 2]) < 1e6
    return is_supported and len(samples) > 0 and _count_levels(model) <= MAX_LEVEL_COUNT


@entry_point
def get_workspace_size(
    model: Model, pool: ThreadPool, height: int64, width: int64, max_keypoints: int64, cell_size: int64
) -> int64:
    """Return the size in bytes of the workspace of a `Plan` with these fields, or -1 if one is not supported."""
    is_valid = min(height, width) > 0 and max(height, width) <= MAX_FRAME_SIDE
    if not (is_valid and 0 <= max_keypoints < 1 << 31 and 0 <= cell_size < 1 << 31 and is_model_supported(model)):
        return -1
    return _get_workspace(Plan(model, pool, height, width, max_keypoints, cell_size, allocate_stack(uint8, (0,)))).size


@inline_kernel
def _is_mask_valid(plan, mask):
    return len(mask) == 0 or mask.shape == (plan.height, plan.width)


@entry_point
def load_frame(plan: Plan, gray: Array(uint8, None, None)) -> bool_:
    """Build the pyramid of `gray`, and forget all peaks. Every other stage needs this one first."""
    if gray.shape != (plan.height, plan.width):
        return False
    workspace = _get_workspace(plan)
    pyramid = workspace.sampler.pyramid
    build_pyramid(plan.pool, pyramid, gray)
    sampling.write_sample_tables(workspace.sampler)
    reset_selector(workspace.selector, estimate_min_contrast(pyramid) if plan.max_keypoints else -1)
    return True


@entry_point
def copy_level(plan: Plan, level: int64, intensities: MutableArray(float32, None, None)) -> bool_:
    """Write pyramid `level` to `intensities`, which has ceil(side / 2**level) pixels along each side of the frame."""
    pyramid = _get_workspace(plan).sampler.pyramid
    if not 0 <= level < len(pyramid.origins) or intensities.shape != get_level_shape(pyramid, level):
        return False
    for y in range(len(intensities)):
        source = pyramid.atlas[pyramid.origins[level, 0] + y][pyramid.origins[level, 1] :]
        target = intensities[y]
        for x in range(len(target)):
            target[x] = float32(source[x]) * pyramid.intensity_step
    return True


@entry_point
def compute_corner_response(plan: Plan, score: MutableArray(float32, None, None)) -> bool_:
    """Write the corner response of level 0 to `score`."""
    if score.shape != (plan.height, plan.width):
        return False
    selector = _get_workspace(plan).selector
    tile = selector.score_tiles[0]
    for top in range(0, plan.height, TILE_HEIGHT):
        for left in range(0, plan.width, TILE_WIDTH):
            height = min(plan.height - top, TILE_HEIGHT)
            width = min(plan.width - left, TILE_WIDTH)
            compute_corner_tile(selector.pyramid, 0, top, left, height, width, selector.corner_buffers[0], tile)
            for y in range(height):
                for x in range(width):
                    score[top + y, left + x] = tile[y, x]
    return True


@entry_point
def add_corner_peaks(plan: Plan, mask: Array(bool_, None, None)) -> bool_:
    """Find the corners on all searched levels, once per frame. `mask` has the frame's shape, or no rows."""
    if not _is_mask_valid(plan, mask):
        return False
    peaks.add_corner_peaks(plan.pool, _get_workspace(plan).selector, mask)
    return True


@inline_kernel
def _are_maps_valid(pyramid, level, maps):
    return maps.score.shape == get_level_shape(pyramid, level) and len(maps.scale) in (0, len(maps.score))


@entry_point
def add_map_peaks(plan: Plan, level: int64, maps: ScoreMaps, mask: Array(bool_, None, None)) -> bool_:
    """Find the peaks of the `maps` of a searched `level`, once per frame. `mask` has the frame's shape, or no rows."""
    selector = _get_workspace(plan).selector
    is_searched = 0 <= level < len(plan.model.selection.level_weights)
    if not (is_searched and _are_maps_valid(selector.pyramid, level, maps) and _is_mask_valid(plan, mask)):
        return False
    peaks.add_map_peaks(plan.pool, selector, level, maps, mask)
    return True


@entry_point
def select_keypoints(plan: Plan, keypoints: Keypoints) -> int64:
    """Write the best peaks to the first of the `plan.max_keypoints` rows of `keypoints`, and return their count."""
    if len(keypoints.points) != plan.max_keypoints:
        return -1
    return top_k.select_keypoints(_get_workspace(plan).selector, keypoints)


@inline_kernel
def _round_to_pixel(coordinate, size):
    """Return the nearest index below `size`. NaN gives 0."""
    return int64(rint(min(coordinate, float32(size - 1)))) if coordinate > 0 else 0


@entry_point
def read_corner_scores(plan: Plan, keypoints: Keypoints) -> None:
    """Set the score of each of `keypoints` to the corner response at its nearest pixel."""
    selector = _get_workspace(plan).selector
    tile = selector.score_tiles[0]
    for index in range(len(keypoints.points)):
        x = _round_to_pixel(keypoints.points[index, 0], plan.width)
        y = _round_to_pixel(keypoints.points[index, 1], plan.height)
        compute_corner_tile(selector.pyramid, 0, y, x, 1, 1, selector.corner_buffers[0], tile)
        keypoints.scores[index] = tile[0, 0]


@entry_point
def read_map_values(plan: Plan, maps: ScoreMaps, keypoints: Keypoints) -> bool_:
    """Set the score, the scale and the angle of each of `keypoints` from the `maps` of level 0 at its nearest pixel."""
    if not _are_maps_valid(_get_workspace(plan).sampler.pyramid, 0, maps):
        return False
    for index in range(len(keypoints.points)):
        x = _round_to_pixel(keypoints.points[index, 0], plan.width)
        y = _round_to_pixel(keypoints.points[index, 1], plan.height)
        keypoints.scores[index] = maps.score[y, x]
        keypoints.scales[index] = maps.scale[y, x] if len(maps.scale) else 1
        keypoints.angles[index] = maps.angle[y, x] if len(maps.angle) else 0
    return True


@kernel
def _sample_task(task_index, thread_index, sampler, keypoints, first_index, transform, patches):
    indices = allocate_stack(uint32, (BATCH_SIZE,))
    start = task_index * BATCH_SIZE
    count = min(len(patches) - start, BATCH_SIZE)
    for row in range(count):
        indices[row] = first_index + start + row
    sampling.sample_patches(sampler, thread_index, keypoints, indices[:count], transform, patches[start:])


@entry_point
def sample_patches(
    plan: Plan,
    keypoints: Keypoints,
    first_index: int64,
    transform: Transform,
    patches: MutableArray(float32, None, None),
) -> bool_:
    """Fill `patches`, which has one column per sample, with the patches of `keypoints` from `first_index` on."""
    is_in_range = 0 <= first_index <= len(keypoints.points) - len(patches)
    if not is_in_range or patches.shape[1] != len(plan.model.pattern.samples):
        return False
    arguments = (_get_workspace(plan).sampler, keypoints, first_index, transform, patches)
    parallel_for(plan.pool, _sample_task, divide_up(len(patches), BATCH_SIZE), arguments)
    return True


@kernel
def _describe_task(task_index, thread_index, workspace, network, keypoints, order, transform, descriptors, offsets):
    """Describe a range of the keypoints in `order`, or in their own order if it is empty."""
    indices = allocate_stack(uint32, (BATCH_SIZE,))
    patches = workspace.patches[thread_index]
    end = min((task_index + 1) * KEYPOINTS_PER_TASK, len(descriptors))
    for start in range(task_index * KEYPOINTS_PER_TASK, end, BATCH_SIZE):
        batch = indices[: min(end - start, BATCH_SIZE)]
        for row in range(len(batch)):
            batch[row] = order[start + row] if len(order) else start + row
        sampling.sample_patches(workspace.sampler, thread_index, keypoints, batch, transform, patches)
        run_network(network, patches, batch, workspace.network_buffers[thread_index], descriptors, offsets)


@inline_kernel
def _can_describe(plan, descriptors):
    shape = plan.model.network.shape
    has_network = len(shape.widths) > 0 and shape.sample_count == len(plan.model.pattern.samples)
    return has_network and descriptors.shape[1] == shape.descriptor_dim


@kernel
def _describe_in_order(plan, keypoints, order, transform, descriptors, offsets):
    arguments = (_get_workspace(plan), plan.model.network, keypoints, order, transform, descriptors, offsets)
    parallel_for(plan.pool, _describe_task, divide_up(len(descriptors), KEYPOINTS_PER_TASK), arguments)


@entry_point
def describe_keypoints(
    plan: Plan,
    keypoints: Keypoints,
    transform: Transform,
    descriptors: MutableArray(float32, "N", None),
    offsets: MutableArray(float32, "N", 2),
) -> bool_:
    """Fill `descriptors` and `offsets` with the polar network's outputs for the first N of `keypoints`."""
    if not _can_describe(plan, descriptors) or len(descriptors) > len(keypoints.points):
        return False
    _describe_in_order(plan, keypoints, allocate_stack(uint32, (0,)), transform, descriptors, offsets)
    return True


@entry_point
def apply_offsets(
    plan: Plan, offsets: Array(float32, None, 2), mask: Array(bool_, None, None), keypoints: Keypoints
) -> bool_:
    """Move the first selected `keypoints` by their scales times `offsets`. On a masked pixel, one returns to its peak.

    A model without offsets passes zeros, as a sub-pixel position can round to a masked pixel too.
    """
    if not _is_mask_valid(plan, mask) or len(offsets) > min(len(keypoints.points), plan.max_keypoints):
        return False
    pixels = _get_workspace(plan).selector.pixels
    for index in range(len(offsets)):
        x = keypoints.points[index, 0] + offsets[index, 0] * keypoints.scales[index]
        y = keypoints.points[index, 1] + offsets[index, 1] * keypoints.scales[index]
        is_masked = len(mask) > 0 and not mask[_round_to_pixel(y, plan.height), _round_to_pixel(x, plan.width)]
        keypoints.points[index, 0] = pixels[index, 0] if is_masked else x
        keypoints.points[index, 1] = pixels[index, 1] if is_masked else y
    return True


@inline_kernel
def _get_identity():
    return Transform(1, 0, 0, 1)


@entry_point
def extract_features(
    plan: Plan,
    gray: Array(uint8, None, None),
    mask: Array(bool_, None, None),
    keypoints: Keypoints,
    descriptors: MutableArray(float32, None, None),
) -> int64:
    """Detect corners in `gray` and describe them with the polar network. Return their count.

    `keypoints` and `descriptors` have `plan.max_keypoints` rows. `mask` has the shape of `gray`, or no rows.
    """
    is_valid = _can_describe(plan, descriptors) and len(descriptors) == len(keypoints.points) == plan.max_keypoints
    if not (is_valid and load_frame(plan, gray) and add_corner_peaks(plan, mask)):
        return -1
    count = select_keypoints(plan, keypoints)
    workspace = _get_workspace(plan)
    order = workspace.selector.tile_order[:count]
    offsets = workspace.offsets[:count]
    _describe_in_order(plan, keypoints, order, _get_identity(), descriptors[:count], offsets)
    apply_offsets(plan, offsets, mask, keypoints)
    return count
