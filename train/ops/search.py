"""Nearest-neighbor search, one-to-one assignment and the rotation vote."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.core.config import MatchingConfig
from runtime.core.constants import DISTANCE_EPSILON, MIN_DESCRIPTOR_NORM, NO_SIMILARITY

QUERY_CHUNK_SIZE = 256  # bounds the size of the similarity matrix


class Window(NamedTuple):
    """The rectangle in which each of N queries may match one of M candidates."""

    centers: Tensor  # (N, 2)
    half_sizes: Tensor  # (N, 2)
    candidate_points: Tensor  # (M, 2)


class Neighbors(NamedTuple):
    """The nearest candidate of each of N queries."""

    indices: Tensor  # (N,) int64; -1 if the query has no candidate
    similarity: Tensor  # (N,) its cosine, or NO_SIMILARITY
    second_similarity: Tensor  # (N,) the highest cosine of any other candidate, or NO_SIMILARITY


def normalize_descriptors(descriptors: Tensor) -> Tensor:
    """Return (N, D) `descriptors` at unit length. A row with a vanishing, huge or NaN norm becomes zero."""
    norms = descriptors.square().sum(1, keepdim=True).sqrt()
    return torch.where((norms > MIN_DESCRIPTOR_NORM) & (norms < 1 / MIN_DESCRIPTOR_NORM), descriptors / norms, 0)


def shift_descriptors(descriptors: Tensor, sector: int, sector_count: int) -> Tensor:
    """Return the descriptors that an image would have after a rotation by `sector` of `sector_count` sectors."""
    return descriptors.roll(sector * descriptors.shape[1] // sector_count, 1)


def is_in_window(points: Tensor, centers: Tensor, half_sizes: Tensor | float) -> Tensor:
    """Return whether each of the (..., 2) `points` is within `half_sizes` of its center, along x and along y."""
    return ((points - centers).abs() <= half_sizes).all(-1)


def find_nearest_neighbors(queries: Tensor, candidates: Tensor, window: Window | None = None) -> Neighbors:
    """Find the two most similar `candidates` of each query. Of equally similar ones, the first is the nearest.

    Args:
        queries: (N, D) unit descriptors, N >= 1.
        candidates: (M, D) unit descriptors, M >= 1.
        window: If given, restricts the candidates of each query.
    """
    chunks = []
    for start in range(0, len(queries), QUERY_CHUNK_SIZE):
        rows = slice(start, start + QUERY_CHUNK_SIZE)
        similarity = queries[rows] @ candidates.T
        if window is not None:
            is_allowed = is_in_window(
                window.candidate_points, window.centers[rows, None], window.half_sizes[rows, None]
            )
            similarity = torch.where(is_allowed, similarity, NO_SIMILARITY)
        best_similarity, indices = similarity.max(1)
        second_similarity = similarity.scatter(1, indices[:, None], NO_SIMILARITY).amax(1)
        chunks.append((torch.where(best_similarity > NO_SIMILARITY, indices, -1), best_similarity, second_similarity))
    return Neighbors(*map(torch.cat, zip(*chunks, strict=True)))


def select_neighbors(condition: Tensor, if_true: Neighbors, if_false: Neighbors) -> Neighbors:
    """Return, for each query, its neighbor in `if_true` or `if_false` according to the (N,) `condition`."""
    return Neighbors(*(torch.where(condition, *fields) for fields in zip(if_true, if_false, strict=True)))


def merge_neighbors(current: Neighbors, update: Neighbors) -> Neighbors:
    """Combine the searches of two variants of the queries, as if each pair had the higher of its two cosines."""
    is_better = update.similarity > current.similarity
    winner = select_neighbors(is_better, update, current)
    loser = select_neighbors(is_better, current, update)
    other_similarity = torch.where(loser.indices == winner.indices, loser.second_similarity, loser.similarity)
    return winner._replace(second_similarity=winner.second_similarity.maximum(other_similarity))


def compute_ratios(neighbors: Neighbors) -> Tensor:
    """Return the (N,) distances to the nearest candidates over those to the second-nearest."""
    nearest = (1 - neighbors.similarity).clamp(min=DISTANCE_EPSILON)
    second_nearest = (1 - neighbors.second_similarity).clamp(min=DISTANCE_EPSILON)
    return (nearest / second_nearest).sqrt()


def enforce_one_to_one(neighbors: Neighbors) -> Tensor:
    """Return an (N,) mask of the queries that keep their candidate: the most similar one, and of equals the first."""
    order = neighbors.similarity.argsort(descending=True, stable=True)
    ranks = order.argsort()
    slots = neighbors.indices + 1
    best_ranks = ranks.new_full((int(slots.max()) + 1,), len(ranks)).scatter_reduce(0, slots, ranks, "amin")
    return (neighbors.indices >= 0) & (best_ranks[slots] == ranks)


def include_competitors(neighbors: Neighbors, is_winner: Tensor) -> Neighbors:
    """Raise each second-highest cosine to that of the best query that lost the same candidate.

    `is_winner` is the result of `enforce_one_to_one`. On a repeated structure of which image 1 shows less than image 0,
    only these queries reveal that a match is ambiguous.
    """
    slots = neighbors.indices + 1
    loser_similarity = torch.where(is_winner, NO_SIMILARITY, neighbors.similarity)
    highest = loser_similarity.new_full((int(slots.max()) + 1,), NO_SIMILARITY)
    highest = highest.scatter_reduce(0, slots, loser_similarity, "amax")
    return neighbors._replace(second_similarity=neighbors.second_similarity.maximum(highest[slots]))


def estimate_rotation(
    queries: Tensor, candidates: Tensor, sector_count: int, config: MatchingConfig, first_sector: int = 0
) -> int:
    """Return the sector, from `first_sector` on, at which the leading `queries` best match the leading `candidates`.

    Each query divides one vote among the sectors, so a few near-identical keypoints on an overlay cannot decide.
    """
    queries = queries[: config.rotation_query_count]
    candidates = candidates[: config.rotation_candidate_count]
    if not len(queries) or not len(candidates):
        return 0
    shifted = [shift_descriptors(queries, sector, sector_count) for sector in range(sector_count)]
    best_similarity = (torch.stack(shifted) @ candidates.T).amax(2)
    votes = (config.rotation_inverse_temperature * best_similarity).softmax(0).sum(1)
    return first_sector + int(votes[first_sector:].argmax())
