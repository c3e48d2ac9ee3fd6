"""The input of the verifier network, and the effect of its output on the inliers."""

from numpy import float32, int64, uint8

from runtime.backends.cpu.compiler import (
    Arena,
    Array,
    MutableArray,
    entry_point,
)
from runtime.backends.cpu.kernels.matching.hypotheses import gather_matches, select_inliers
from runtime.backends.cpu.kernels.matching.problem import MatchProblem, copy_to_frame, get_frame_scale
from runtime.backends.cpu.kernels.matching.state import allocate_state


@entry_point
def get_sector(problem: MatchProblem, workspace: MutableArray(uint8, None)) -> int64:
    """Return the rotation of image 1 against image 0, in steps of 360 / `problem.sector_count` degrees."""
    return allocate_state(Arena(workspace, 0), problem).current.sector[0]


@entry_point
def get_verifier_pairs(
    problem: MatchProblem,
    points0: MutableArray(float32, "N", 2),
    points1: MutableArray(float32, "N", 2),
    workspace: MutableArray(uint8, None),
) -> int64:
    """Write the putative matches in frame pixels, and return their number. N is that of the keypoints of image 0.

    The verifier compares an upright patch of frame 0 with one of frame 1 that is rotated by `get_sector`.
    """
    state = allocate_state(Arena(workspace, 0), problem)
    matches = gather_matches(problem, state, state.current.neighbors, state.current.is_putative)
    count = min(len(matches.points0), len(points0))
    for index in range(count):
        copy_to_frame(matches.points0[index], get_frame_scale(problem.features0), points0[index])
        copy_to_frame(matches.points1[index], get_frame_scale(problem.features1), points1[index])
    return count


@entry_point
def apply_verifier(
    problem: MatchProblem, probabilities: Array(float32, None), workspace: MutableArray(uint8, None)
) -> None:
    """Raise the ratios of the pairs of `get_verifier_pairs` that have low `probabilities`, and filter again."""
    state = allocate_state(Arena(workspace, 0), problem)
    hypothesis = state.current
    index = 0
    for row in range(len(hypothesis.ratios)):
        if hypothesis.is_putative[row] and index < len(probabilities):
            hypothesis.ratios[row] *= 1 + problem.config.verifier_weight * (1 - probabilities[index])
            index += 1
    select_inliers(problem, state, hypothesis)
