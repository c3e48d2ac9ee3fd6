"""Export of keypoints and verified matches as a COLMAP database."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pycolmap

from runtime.batch import ProgressCallback, extract_images, ignore_progress, list_image_names, map_in_threads
from runtime.core.atomic import PathLike, atomic_write
from runtime.core.features import Features
from runtime.core.geometry.camera import Camera
from runtime.core.outputs import validate_free_space
from runtime.core.validation import validate_choice
from runtime.errors import InputError
from runtime.matcher import Matcher
from runtime.pairs import Pair, generate_retrieval_pairs, generate_sequential_pairs, read_pairs, remove_duplicate_pairs

logger = logging.getLogger(__name__)

PIXEL_CENTER_OFFSET = 0.5  # COLMAP's top-left pixel has its center at (0.5, 0.5)
MIN_INLIER_COUNT = 15  # COLMAP's mapper ignores a pair with fewer
ALWAYS_SIGNIFICANT_INLIER_COUNT = 100  # COLMAP finds fewer by chance too, so they must also pass a significance test
# Most of the matches are inliers, so RANSAC needs fewer trials than with COLMAP's defaults of 0.25 and 100.
RANSAC_OPTIONS = {"min_inlier_ratio": 0.5, "min_num_trials": 10, "random_seed": 0}
# COLMAP aborts the process if a write fails, so free space is checked ahead of the writes.
WRITE_AHEAD_LOG_BYTES = 5_000_000  # SQLite's log grows to 4 MB before it is merged
MAX_BYTES_PER_IMAGE = 2000
MAX_BYTES_PER_KEYPOINT = 10
MAX_BYTES_PER_MATCH = 20
SPACE_CHECK_INTERVAL_PAIRS = 32
ESTIMATED_CAMERA_MODELS = {"pinhole": "SIMPLE_RADIAL", "fisheye": "OPENCV_FISHEYE"}

CameraModel = Literal["pinhole", "fisheye"]


class DatabaseSummary(NamedTuple):
    """The result of `create_database`."""

    image_count: int
    verified_pair_count: int
    skipped_names: list[str]  # each has a logged warning


@dataclass(frozen=True)
class _View:
    image_id: int
    camera: pycolmap.Camera
    features: Features
    points: np.ndarray  # (N, 2), the keypoints in COLMAP's convention


def create_database(
    matcher: Matcher,
    directory: PathLike,
    output_path: PathLike,
    *,
    pairs_path: PathLike | None = None,
    overlap: int | None = None,
    retrieval_count: int | None = None,
    camera: Camera | CameraModel = "pinhole",
    single_camera: bool = False,
    mask: np.ndarray | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DatabaseSummary:
    """Write a new database for COLMAP's mapper. Matches on a static overlay are omitted.

    It matches the union of the pairs that `pairs_path`, `overlap` and `retrieval_count` select, or all without them.

    Args:
        matcher: The extractor and matcher.
        directory: The images, which are named by their paths relative to it.
        output_path: The database, which must not exist.
        pairs_path: A text file with two image names a line.
        overlap: Pair each image with this many following ones.
        retrieval_count: Pair each image with this many similar ones.
        camera: The calibration of all images, or the model whose parameters COLMAP is to estimate.
        single_camera: All images share their intrinsics. A `Camera` implies it.
        mask: The mask of every image.
        progress: Reports progress.

    Returns:
        The counts of images and verified pairs, and the skipped images.

    Raises:
        InputError: an input is invalid, fewer than two images are readable, or `output_path` exists or is unwritable.
    """
    directory = Path(directory)
    output_path = Path(output_path)
    _validate_absent(output_path)
    reader_options = _create_reader_options(camera)
    names, skipped_names = list_image_names(directory)
    pairs = [] if pairs_path is None else _read_distinct_pairs(Path(pairs_path), names)
    has_verifier = matcher.options.verify and matcher.bundle.config.verifier_pattern is not None
    features = dict(extract_images(matcher, directory, names, mask, has_verifier, progress))
    single_camera = single_camera or isinstance(camera, Camera)
    _validate_images(directory, features, single_camera)

    with atomic_write(output_path) as database_path, _translate_colmap_errors(output_path):
        keypoint_bytes = MAX_BYTES_PER_KEYPOINT * sum(map(len, features.values()))
        validate_free_space(database_path, WRITE_AHEAD_LOG_BYTES + MAX_BYTES_PER_IMAGE * len(features) + keypoint_bytes)
        pycolmap.Database.open(database_path).close()
        camera_mode = pycolmap.CameraMode.SINGLE if single_camera else pycolmap.CameraMode.AUTO
        pycolmap.import_images(database_path, directory, camera_mode, list(features), reader_options)
        with pycolmap.Database.open(database_path) as database:
            views = _write_keypoints(database, features)
            _validate_images(directory, {name: features[name] for name in views}, single_camera)
            if overlap is not None:
                pairs += generate_sequential_pairs(list(views), overlap)
            if retrieval_count is not None:
                pairs += generate_retrieval_pairs(matcher, list(views), features.__getitem__, retrieval_count, progress)
            is_exhaustive = pairs_path is None and overlap is None and retrieval_count is None
            pairs = list(combinations(views, 2)) if is_exhaustive else remove_duplicate_pairs(pairs)
            view_pairs = [(views[name0], views[name1]) for name0, name1 in pairs if name0 in views and name1 in views]
            verified_pair_count = _write_matches(database, database_path, matcher, view_pairs, progress)
        _validate_absent(output_path)  # another process may have written it meanwhile
    return DatabaseSummary(
        len(views), verified_pair_count, skipped_names + [name for name in names if name not in views]
    )


def _validate_absent(output_path: Path) -> None:
    if output_path.exists():
        raise InputError(f"{output_path} already exists; remove it, or choose another --out")


def _validate_images(directory: Path, features: dict[str, Features], single_camera: bool) -> None:
    if len(features) < 2:
        raise InputError(f"{directory} contains fewer than two readable images")
    names_by_size = {image_features.image_size: name for name, image_features in features.items()}
    if single_camera and len(names_by_size) > 1:
        sizes = [f"{name} is {width}x{height}" for (width, height), name in names_by_size.items()]
        raise InputError(f"a single camera requires one image size, but {sizes[0]} and {sizes[1]}")


def _read_distinct_pairs(pairs_path: Path, names: list[str]) -> list[Pair]:
    pairs = []
    for name0, name1 in read_pairs(pairs_path, names):
        if name0 == name1:
            logger.warning("skipped the pair of %s with itself", name0)
        else:
            pairs.append((name0, name1))
    return pairs


def _create_reader_options(camera: Camera | CameraModel) -> pycolmap.ImageReaderOptions:
    if not isinstance(camera, Camera):
        validate_choice("camera", camera, tuple(ESTIMATED_CAMERA_MODELS))
        return pycolmap.ImageReaderOptions(camera_model=ESTIMATED_CAMERA_MODELS[camera])
    distortion = np.trim_zeros(np.ravel([] if camera.distortion is None else camera.distortion), "b")
    if camera.model == "fisheye":
        model_name, coefficient_count = "OPENCV_FISHEYE", 4
    elif len(distortion) == 0:
        model_name, coefficient_count = "PINHOLE", 0
    elif len(distortion) <= 4:
        model_name, coefficient_count = "OPENCV", 4
    else:
        model_name, coefficient_count = "FULL_OPENCV", 8
    if len(distortion) > coefficient_count or camera.K[0, 1]:
        raise InputError("COLMAP has no camera model with skew, thin prism or tilt coefficients")
    focal_lengths = camera.K.diagonal()[:2]
    principal_point = camera.K[:2, 2] + PIXEL_CENTER_OFFSET
    coefficients = np.pad(distortion, (0, coefficient_count - len(distortion)))
    parameters = np.concatenate([focal_lengths, principal_point, coefficients]).tolist()
    return pycolmap.ImageReaderOptions(camera_model=model_name, camera_params=",".join(map(repr, parameters)))


@contextmanager
def _translate_colmap_errors(output_path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"cannot write {output_path}: {error}") from error


def _write_keypoints(database: pycolmap.Database, features: dict[str, Features]) -> dict[str, _View]:
    """Write the keypoints of the images that COLMAP imported, and return those images."""
    images = {image.name: image for image in database.read_all_images()}
    views = {}
    for name, image_features in features.items():
        if name not in images:
            logger.warning("skipped %s: COLMAP cannot read its format", name)
            continue
        image = images[name]
        camera = database.read_camera(image.camera_id)
        if (camera.width, camera.height) != image_features.image_size:
            raise InputError(
                f"COLMAP reads {name} as {camera.width}x{camera.height}, not as stored; remove its orientation tag"
            )
        points = image_features.keypoints + PIXEL_CENTER_OFFSET
        database.write_keypoints(image.image_id, points)
        views[name] = _View(image.image_id, camera, image_features, points.astype(float))
    return views


def _write_matches(
    database: pycolmap.Database,
    database_path: Path,
    matcher: Matcher,
    pairs: list[tuple[_View, _View]],
    progress: ProgressCallback,
) -> int:
    """Match and verify `pairs`, and return the number that are verified."""
    options = pycolmap.TwoViewGeometryOptions(ransac=RANSAC_OPTIONS)

    def match_pair(pair: tuple[_View, _View]) -> tuple[np.ndarray, pycolmap.TwoViewGeometry | None] | None:
        view0, view1 = pair
        matches = matcher.match(view0.features, view1.features, refine=False)
        indices = matches.indices[~matches.is_overlay].astype(np.uint32)
        if len(indices) < MIN_INLIER_COUNT:
            return None
        geometry = pycolmap.estimate_two_view_geometry(
            view0.camera, view0.points, view1.camera, view1.points, indices, options
        )
        inlier_count = len(geometry.inlier_matches)
        is_verified = inlier_count >= MIN_INLIER_COUNT and (
            inlier_count >= ALWAYS_SIGNIFICANT_INLIER_COUNT
            or matches.homography() is not None
            or matches.fundamental(options.ransac.max_error / 2) is not None
        )
        return indices, geometry if is_verified else None

    interval_bytes = SPACE_CHECK_INTERVAL_PAIRS * MAX_BYTES_PER_MATCH * matcher.options.max_keypoints
    verified_pair_count = 0
    results = progress(map_in_threads(matcher, match_pair, pairs), "matching", len(pairs))
    for index, ((view0, view1), result) in enumerate(zip(pairs, results, strict=True)):
        if index % SPACE_CHECK_INTERVAL_PAIRS == 0:
            validate_free_space(database_path, WRITE_AHEAD_LOG_BYTES + interval_bytes)
        if result is None:
            continue
        indices, geometry = result
        database.write_matches(view0.image_id, view1.image_id, indices)
        if geometry is not None:
            database.write_two_view_geometry(view0.image_id, view1.image_id, geometry)
            verified_pair_count += 1
    return verified_pair_count
