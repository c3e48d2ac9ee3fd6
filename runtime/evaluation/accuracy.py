"""Runs methods over datasets, and averages a metric."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from runtime.core.geometry import get_resize_matrix
from runtime.errors import InputError
from runtime.evaluation import metrics
from runtime.evaluation.datasets import (
    PlanarPair,
    PosedPair,
    load_hpatches_pairs,
    load_posed_pairs,
    load_registered_pairs,
)
from runtime.evaluation.datasets.patches import load_patch_pairs
from runtime.evaluation.methods import Method
from runtime.images import downscale_image, to_grey

PATCH_BATCH_SIZE = 4096
REGISTERED_ROTATION_DEGREES = 5
REGISTERED_SCALE_FACTOR = 1.1

Scores = dict[str, float]
ScoredCase = tuple[str, Method, Scores]  # the group, the method, and its scores on one pair or patch set


@dataclass(frozen=True)
class EvaluationPair:
    """A pair of images as every method receives it."""

    gray0: np.ndarray
    gray1: np.ndarray
    ground_truth: np.ndarray  # the 3x3 homography, or the 4x4 T_0to1 if there are `intrinsics`
    intrinsics: np.ndarray | None = None  # (2, 3, 3)


def evaluate_methods(
    methods: Sequence[Method], paths: Sequence[Path], metric: str, max_side: int, threshold: float, by_group: bool
) -> list[dict[str, Any]]:
    """Return one row of mean scores per dataset and method.

    Args:
        methods: The models and baselines.
        paths: The datasets: directories, or lists of posed pairs.
        metric: "matching", "match-score", "repeatability" or "fpr95".
        max_side: Images are downscaled to this long side, in pixels.
        threshold: The maximum distance of a repeated keypoint, in pixels.
        by_group: Return one row per sequence or category instead of per dataset.

    Raises:
        InputError: a dataset is missing or malformed, or does not support `metric`.
    """
    scored_datasets = []
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no file or directory {path}")
        if metric == "fpr95":
            scored_datasets.append(_score_patch_sets(methods, path))
        else:
            scored_datasets.append(_score_pairs(methods, _find_pairs(path, metric), metric, max_side, threshold))

    rows = []
    for path, scored_cases in zip(paths, scored_datasets, strict=True):
        scores_by_row = defaultdict(list)
        for group, method, scores in scored_cases:
            scores_by_row[group if by_group else path.resolve().name, method].append(scores)
        for (data_name, method), cases in scores_by_row.items():
            means = {name: float(np.mean([scores[name] for scores in cases])) for name in cases[0]}
            rows.append({"data": data_name, "method": method.name, "cases": len(cases)} | means)
    return rows


def _find_pairs(path: Path, metric: str) -> Sequence[PlanarPair | PosedPair]:
    pairs_paths = [path] if path.is_file() else sorted(path.rglob("pairs.txt"))
    if pairs_paths and metric != "matching":
        raise InputError(f"--measure {metric} requires homographies, but {pairs_paths[0]} has poses")
    posed_pairs = [pair for pairs_path in pairs_paths for pair in load_posed_pairs(pairs_path)]
    pairs = posed_pairs if pairs_paths else load_hpatches_pairs(path) or load_registered_pairs(path)
    if not pairs:
        raise InputError(
            f"{path} contains no sequences (H_1_2), registered pairs (NAME_a, NAME_b) or posed pairs (pairs.txt)"
        )
    return pairs


def _score_pairs(
    methods: Sequence[Method], pairs: Sequence[PlanarPair | PosedPair], metric: str, max_side: int, threshold: float
) -> Iterator[ScoredCase]:
    for pair in tqdm(pairs, disable=None, leave=False):
        loaded_pair = _load_pair(pair, max_side)
        for method in methods:
            if metric == "matching":
                scores = _measure_matching(method, loaded_pair)
            elif metric == "match-score":
                scores = _measure_match_score(method, loaded_pair)
            else:
                scores = _measure_repeatability(method, loaded_pair, threshold)
            yield pair.group, method, scores


def _score_patch_sets(methods: Sequence[Method], directory: Path) -> Iterator[ScoredCase]:
    for group, patches0, patches1, is_match in tqdm(load_patch_pairs(directory), disable=None, leave=False):
        batches = [slice(start, start + PATCH_BATCH_SIZE) for start in range(0, len(patches0), PATCH_BATCH_SIZE)]
        for method in methods:
            scores = np.concatenate([method.score_patches(patches0[batch], patches1[batch]) for batch in batches])
            yield group, method, {"fpr95": metrics.compute_fpr95(scores, is_match)}


def _load_pair(pair: PlanarPair | PosedPair, max_side: int) -> EvaluationPair:
    gray0, resize0 = _load_image(pair.path0, max_side)
    gray1, resize1 = _load_image(pair.path1, max_side)
    if isinstance(pair, PosedPair):
        return EvaluationPair(gray0, gray1, pair.T_0to1, np.stack([resize0, resize1]) @ pair.intrinsics)
    if pair.homography is not None:
        return EvaluationPair(gray0, gray1, resize1 @ pair.homography @ np.linalg.inv(resize0))

    # Image 1 of a registered pair is warped, so that a method cannot match by position.
    height, width = gray1.shape
    center = (0.55 * width, 0.45 * height)
    affine = cv2.getRotationMatrix2D(center, REGISTERED_ROTATION_DEGREES, REGISTERED_SCALE_FACTOR)
    warped = cv2.warpAffine(gray1, affine, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    homography = np.vstack([affine, [0, 0, 1]]) @ get_resize_matrix(gray0.shape[::-1], (width, height))
    return EvaluationPair(gray0, warped, homography)


def _load_image(path: Path, max_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the downscaled gray image, and the homography from the file's pixels to its own."""
    original = to_grey(path)
    gray = downscale_image(original, max_side)
    return gray, get_resize_matrix(original.shape[::-1], gray.shape[::-1])


def _measure_matching(method: Method, pair: EvaluationPair) -> Scores:
    start = time.perf_counter()
    matches = method.match(method.extract(pair.gray0), method.extract(pair.gray1))
    milliseconds = (time.perf_counter() - start) * 1000
    if pair.intrinsics is None:
        correct = metrics.is_correct(matches.points0, matches.points1, pair.ground_truth)
        error = metrics.compute_corner_error(matches.homography(), pair.ground_truth, pair.gray0.shape)
        aucs = {"auc@5px": metrics.compute_auc(error, 5)}
    else:
        correct = metrics.is_on_epipolar_line(matches.points0, matches.points1, pair.intrinsics, pair.ground_truth)
        error = metrics.compute_pose_error(matches.pose(pair.intrinsics[0], pair.intrinsics[1]), pair.ground_truth)
        aucs = {f"auc@{degrees}deg": metrics.compute_auc(error, degrees) for degrees in (5, 20)}
    return {"ms": milliseconds, "correct": float(correct.sum()), "precision": metrics.compute_fraction(correct)} | aucs


def _measure_match_score(method: Method, pair: EvaluationPair) -> Scores:
    features0 = method.extract(pair.gray0)
    features1 = method.extract(pair.gray1)
    is_visible = metrics.is_in_bounds(features0.keypoints, pair.ground_truth, pair.gray1.shape)
    if not is_visible.any() or not len(features1.keypoints):
        return {"match score": 0.0}
    descriptors0 = method.normalize_descriptors(features0.descriptors)[is_visible]
    similarities = descriptors0 @ method.normalize_descriptors(features1.descriptors).T
    points0 = features0.keypoints[is_visible]
    return {"match score": metrics.compute_match_score(points0, features1.keypoints, similarities, pair.ground_truth)}


def _measure_repeatability(method: Method, pair: EvaluationPair, threshold: float) -> Scores:
    points0 = method.extract(pair.gray0).keypoints
    points1 = method.extract(pair.gray1).keypoints
    points0 = points0[metrics.is_in_bounds(points0, pair.ground_truth, pair.gray1.shape)]
    points1 = points1[metrics.is_in_bounds(points1, np.linalg.inv(pair.ground_truth), pair.gray0.shape)]
    return {"repeatability": metrics.compute_repeatability(points0, points1, pair.ground_truth, threshold)}
