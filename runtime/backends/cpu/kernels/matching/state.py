"""The layout of the workspace, which holds the state of a match between calls."""

from numpy import bool_, float32, int32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    kernel,
    struct,
)
from runtime.backends.cpu.kernels.consensus import (
    allocate_local_motion,
    get_consensus_workspace_size,
)
from runtime.backends.cpu.kernels.matching.problem import MatchProblem, can_refine
from runtime.backends.cpu.kernels.matching_config import is_valid_config
from runtime.backends.cpu.kernels.refinement import (
    allocate_blurred_image,
)
from runtime.backends.cpu.kernels.search.neighbors import Neighbors, allocate_neighbors
from runtime.backends.cpu.kernels.search.quantization import DescriptorSet, allocate_descriptor_set
from runtime.backends.cpu.kernels.search.scan import get_search_workspace_size


@struct
class _Hypothesis:
    """The putative matches at one rotation, with one element per keypoint of image 0."""

    sector: MutableArray(int64, 1)
    neighbors: Neighbors
    ratios: MutableArray(float32, None)
    is_putative: MutableArray(bool_, None)
    is_inlier: MutableArray(bool_, None)


@struct
class _State:
    """The arrays in the workspace. The fields up to `current` persist between calls."""

    queries: DescriptorSet
    candidates: DescriptorSet
    all_query_rows: MutableArray(int32, None)  # 0, 1, 2 and so on
    all_candidate_rows: MutableArray(int32, None)
    current: _Hypothesis
    trial: _Hypothesis
    spare_neighbors: Neighbors
    query_rows: MutableArray(int32, None)
    candidate_rows: MutableArray(int32, None)
    best_rows: MutableArray(int32, None)  # per candidate
    points0: MutableArray(float32, None, 2)  # these four have a row per match
    points1: MutableArray(float32, None, 2)
    ratios: MutableArray(float32, None)
    flags: MutableArray(bool_, None)
    votes: MutableArray(float32, None, None)  # per voting query and sector, and a last row for the totals
    scratch: MutableArray(uint8, None)  # the workspace of the search and of the consensus


@kernel
def _allocate_hypothesis(arena, count):
    return _Hypothesis(
        sector=allocate(arena, int64, 1),
        neighbors=allocate_neighbors(arena, count),
        ratios=allocate(arena, float32, count),
        is_putative=allocate(arena, bool_, count),
        is_inlier=allocate(arena, bool_, count),
    )


@kernel
def allocate_state(arena, problem):
    count0, dimension = problem.features0.descriptors.shape
    count1 = len(problem.features1.descriptors)
    scratch_size = max(get_search_workspace_size(count0, count1, dimension), get_consensus_workspace_size(count0))
    return _State(
        queries=allocate_descriptor_set(arena, problem.features0.descriptors),
        candidates=allocate_descriptor_set(arena, problem.features1.descriptors),
        all_query_rows=allocate(arena, int32, count0),
        all_candidate_rows=allocate(arena, int32, count1),
        current=_allocate_hypothesis(arena, count0),
        trial=_allocate_hypothesis(arena, count0),
        spare_neighbors=allocate_neighbors(arena, count0),
        query_rows=allocate(arena, int32, count0),
        candidate_rows=allocate(arena, int32, count1),
        best_rows=allocate(arena, int32, count1),
        points0=allocate(arena, float32, (count0, 2)),
        points1=allocate(arena, float32, (count0, 2)),
        ratios=allocate(arena, float32, count0),
        flags=allocate(arena, bool_, count0),
        votes=allocate(arena, float32, (min(count0, problem.config.rotation_query_count) + 1, problem.sector_count)),
        scratch=allocate(arena, uint8, scratch_size),
    )


@kernel
def allocate_guided_buffers(arena, problem):
    """Return the motion and the window half sizes of each keypoint, the affines of each match, and two images."""
    count = len(problem.features0.keypoints)
    height0, width0 = problem.features0.frame.shape if can_refine(problem) else (0, 0)
    height1, width1 = problem.features1.frame.shape if can_refine(problem) else (0, 0)
    return (
        allocate_local_motion(arena, count),
        allocate(arena, float32, (count, 2)),
        allocate(arena, float32, (count, 4)),
        (allocate_blurred_image(arena, height0, width0), allocate_blurred_image(arena, height1, width1)),
    )


@entry_point
def get_matching_workspace_size(problem: MatchProblem) -> int64:
    """Return the number of bytes of `workspace` for `problem`, or -1 if it is invalid and must not be matched.

    It is invalid if its config is, if a feature set is empty, or if the shapes of its arrays disagree.
    """
    count0, dimension0 = problem.features0.descriptors.shape
    count1, dimension1 = problem.features1.descriptors.shape
    if min(count0, count1, dimension0, problem.sector_count) < 1 or dimension0 != dimension1:
        return -1
    if len(problem.window_centers) not in (0, count0) or not is_valid_config(problem.config):
        return -1
    arena = Arena(allocate_stack(uint8, (0,)), 0)
    allocate_state(arena, problem)
    allocate_guided_buffers(arena, problem)
    return arena.size
